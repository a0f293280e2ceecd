"""The ways to run a case."""

import dataclasses
import functools
import gc
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blocked as jb
from benchmarks.timing import steady_turn

from .foreign import FOREIGN, Model
from .networks import LEARNING_RATE, NETWORKS, build
from .parts import identity
from .twins import with_our_layers

THREADS = len(os.sched_getaffinity(0))
OURS = "optimize"
CONSTANT = "constant-weights"
RELEASED = "released "
BF16 = "bf16"  # With f32 parameters, which are constant in inference.
OPENVINO_DEFAULT = "openvino-default"  # It takes bf16 where the CPU has that.
INT8 = "int8"  # By Qwix, with static scales and constant weights.
INT8_PEERS = "onnxruntime-int8", "openvino-int8"
RUNTIMES = "onnxruntime", "openvino", OPENVINO_DEFAULT, *INT8_PEERS
PEERS = *RUNTIMES, "torch", "torch-channels-last"
NAMES = OURS, CONSTANT, BF16, INT8, "our-layers", "stock", *PEERS


@dataclasses.dataclass(frozen=True)
class Case:
    network: str
    batch: int
    training: bool

    def __str__(self) -> str:
        return f"{self.network} {'training' if self.training else 'inference'} batch {self.batch}"

    @property
    def kind(self) -> str:
        return NETWORKS[self.network].kind if self.network in NETWORKS else "other"

    def has(self, rival: str) -> bool:
        if rival == "our-layers":
            return self.training and NETWORKS[self.network].has_twin
        if rival in (CONSTANT, INT8, *RUNTIMES) and self.training:
            return False
        if self.kind == "transformer":
            return rival in (OURS, CONSTANT, BF16, "stock", *RUNTIMES[:3])
        return self.kind == "convolutional" or rival in (OURS, CONSTANT, "stock")

    def inputs(self, example: tuple[int, ...]) -> np.ndarray:
        generator, shape = np.random.default_rng(0), (self.batch, *example)
        if self.network in NETWORKS and (words := NETWORKS[self.network].words):
            return generator.integers(1, words, shape, np.int32)
        return generator.standard_normal(shape, np.float32)


@dataclasses.dataclass
class Rival:
    call: Callable[[], Any]
    compile_seconds: float | None = None
    buffer_bytes: int | None = None
    resident_bytes: int = 0  # What the first calls add to the peak.
    error: float = 0.0
    second_call_seconds: float = 0.0
    seconds: list[float] = dataclasses.field(default_factory=list)
    remote_turn: Callable[[], tuple[Any, list[float]]] | None = None

    def turn(self) -> tuple[Any, list[float]]:
        return self.remote_turn() if self.remote_turn else steady_turn(self.call)


def _compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Rival:
    jax.clear_caches()  # Or the first rival would trace Flax's layers for the others.
    gc.collect()
    start = time.perf_counter()
    compiled = jax.jit(function, **options).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Rival(compiled, seconds, peak - memory.alias_size_in_bytes)


@functools.lru_cache(maxsize=1)
def _model(name: str) -> Model:
    if name in FOREIGN:
        model = FOREIGN[name]()
        # Or the first rival's compilation would include the framework's lazy imports.
        jax.eval_shape(lambda x: model.apply(model.weights, x), np.zeros((1, *model.example), "f4"))
        return model
    network = build(NETWORKS[name].define)
    network.eval()
    return Model(lambda network, x: network(x), network, NETWORKS[name].example)


def _inference(model: Model, images: jax.Array, transform: Any, *, constant: bool) -> Rival:
    leaves, tree = jax.tree.flatten(model.weights)
    weights = [] if constant else leaves
    function = transform(lambda weights, x: model.apply(tree.unflatten(weights or leaves), x))
    rival = _compiled(function, weights, images)
    return dataclasses.replace(rival, call=lambda: np.asarray(rival.call(weights, images)))


def _training(network: nnx.Module, images: jax.Array, transform: Any) -> Rival:
    graph, *state = nnx.split(network, nnx.Param, ...)
    leaves, tree = jax.tree.flatten(state)
    loss_of = transform(lambda network, x: (network(x) ** 2).mean())

    def step(leaves: list[jax.Array], images: jax.Array) -> Any:
        network = nnx.merge(graph, *tree.unflatten(leaves))
        loss, gradients = nnx.value_and_grad(loss_of)(network, images)
        _, parameters, statistics = nnx.split(network, nnx.Param, ...)
        parameters = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients)
        return loss, jax.tree.leaves([parameters, statistics])

    rival = _compiled(step, leaves, images, donate_argnums=0)

    def call() -> float:
        loss, leaves[:] = jax.block_until_ready(rival.call(leaves, images))
        return float(loss)

    return dataclasses.replace(rival, call=call)


def _peer_call(
    case: Case, name: str, network: nnx.Module, images: np.ndarray, threads: int
) -> Callable[[], Any]:
    from . import peers  # The other rivals run without PyTorch and ONNX Runtime.

    runtimes = {
        "onnxruntime": peers.onnx_call,
        "openvino": peers.openvino_call,
        OPENVINO_DEFAULT: functools.partial(peers.openvino_call, in_f32=False),
        "onnxruntime-int8": functools.partial(peers.onnx_call, in_int8=True),
        "openvino-int8": functools.partial(peers.openvino_call, in_f32=False, in_int8=True),
    }
    if runtime := runtimes.get(name):
        return runtime(network, images, threads)
    return peers.torch_call(
        network, images, threads, training=case.training, channels_last=name != "torch"
    )


def _in_bf16(network: nnx.Module) -> nnx.Module:
    """As if each layer had been given that `dtype`."""
    mixed = nnx.Sequential(nnx.clone(network), jnp.float32)
    mixed.set_attributes(dtype=jnp.bfloat16)
    return mixed


@functools.lru_cache(maxsize=1)
def _in_int8(name: str) -> nnx.Module:
    from .quantized import in_int8  # The other rivals run without Qwix.

    model = _model(name)
    images = np.random.default_rng(0).standard_normal((1, *model.example), np.float32)
    return in_int8(model.weights, images)


def prepare(case: Case, name: str, threads: int = THREADS) -> Rival:
    """`threads` are those of a peer."""
    model = _model(case.network)
    images = case.inputs(model.example)
    if name in PEERS:
        return Rival(_peer_call(case, name, model.weights, images, threads))
    transform = identity if name in ("stock", "our-layers") else jb.optimize
    if not case.training:
        model = model._replace(weights=_in_bf16(model.weights)) if name == BF16 else model
        model = model._replace(weights=_in_int8(case.network)) if name == INT8 else model
        is_constant = name in (CONSTANT, BF16, INT8)
        return _inference(model, jax.device_put(images), transform, constant=is_constant)
    define = NETWORKS[case.network].define
    network = build((lambda: with_our_layers(define())) if name == "our-layers" else define)
    return _training(
        _in_bf16(network) if name == BF16 else network, jax.device_put(images), transform
    )

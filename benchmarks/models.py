"""Times whole networks on blocked layers against Flax, PyTorch and ONNX Runtime."""

import argparse
import dataclasses
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from tqdm import tqdm

import jax_blocked as jb
from benchmarks import tuning
from benchmarks.models_networks import SHIFTED, build, fold_dense_batch_norms
from benchmarks.models_peers import onnx_call, torch_call
from examples.shufflenet import BLOCKED, FLAX, fold_batch_norms, loss_of

OURS = "jax_blocked"
LAYERS = {OURS: BLOCKED, "flax": FLAX, "flax-shifted": SHIFTED}
PEERS = ("flax", "flax-shifted", "torch", "torch-channels-last", "onnxruntime")
THREADS = len(os.sched_getaffinity(0))
# A turn repeats a quick call, so that each rival runs with warm caches and threads.
TURN_SECONDS = 0.3


@dataclasses.dataclass(frozen=True)
class Case:
    network: str
    width: float
    batch: int
    training: bool

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.network} {self.width}x {mode} batch {self.batch}"

    def has(self, peer: str) -> bool:
        if self.network == "resnet18":
            return peer == "flax"
        return not (self.training and peer == "onnxruntime")


@dataclasses.dataclass
class Rival:
    call: Callable[[], Any]
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    error: float = 0.0
    seconds: list[float] = dataclasses.field(default_factory=list)


def compiled_rival(
    function: Callable[..., Any], *arguments: Any, **options: Any
) -> tuple[Any, Rival]:
    start = time.perf_counter()
    compiled = jax.jit(function, **options).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return compiled, Rival(compiled, seconds, peak - memory.alias_size_in_bytes)


def jax_inference(model: nnx.Module, images: jax.Array) -> Rival:
    model.eval()
    leaves, tree = jax.tree.flatten(model)
    compiled, rival = compiled_rival(lambda leaves, x: tree.unflatten(leaves)(x), leaves, images)
    return dataclasses.replace(rival, call=lambda: np.asarray(compiled(leaves, images)))


def jax_training(model: nnx.Module, images: jax.Array, labels: jax.Array) -> Rival:
    graph, *state = nnx.split(model, nnx.Param, ...)
    leaves, tree = jax.tree.flatten(state)

    def step(leaves: list[jax.Array], images: jax.Array, labels: jax.Array) -> Any:
        model = nnx.merge(graph, *tree.unflatten(leaves))
        loss, gradients = nnx.value_and_grad(loss_of)(model, images, labels)
        _, parameters, statistics = nnx.split(model, nnx.Param, ...)
        parameters = jax.tree.map(lambda p, g: p - 1e-3 * g, parameters, gradients)
        return loss, jax.tree.leaves([parameters, statistics])

    compiled, rival = compiled_rival(step, leaves, images, labels, donate_argnums=0)

    def call() -> float:
        loss, leaves[:] = jax.block_until_ready(compiled(leaves, images, labels))
        return float(loss)

    return dataclasses.replace(rival, call=call)


def prepare(case: Case, name: str) -> Rival:
    generator = np.random.default_rng(0)
    images = generator.standard_normal((case.batch, 224, 224, 3), np.float32)
    labels = generator.integers(1000, size=case.batch) if case.training else None
    if name == "onnxruntime":
        return Rival(onnx_call(case.network, case.width, images, THREADS))
    if name.startswith("torch"):
        channels_last = name != "torch"
        return Rival(
            torch_call(case.network, case.width, images, labels, channels_last=channels_last)
        )
    model = build(case.network, LAYERS[name], case.width)
    if case.training:
        return jax_training(model, jax.device_put(images), jax.device_put(labels))
    if name == OURS:
        fold_batch_norms(model)
    elif name == "flax-shifted":
        fold_dense_batch_norms(model)
    return jax_inference(model, jax.device_put(images))


def compare(case: Case, rivals: dict[str, Rival]) -> None:
    """Checks the logits, or the losses of two steps: the second depends on the gradients."""
    calls = range(2 if case.training else 1)
    outputs = {name: np.array([rival.call() for _ in calls]) for name, rival in rivals.items()}
    for name, rival in rivals.items():
        rival.error = np.abs(outputs[name] - outputs[OURS]).max()
        if not rival.error <= (1e-2 if case.training else 1e-3):
            raise SystemExit(f"{case}: {name} differs from {OURS} by {rival.error}")


def take_turn(rival: Rival) -> None:
    time.sleep(0.03)  # The previous rival's threads stop spinning.
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        rival.call()
        rival.seconds.append(time.perf_counter() - start)


def report(case: Case, rivals: dict[str, Rival]) -> str:
    ours = statistics.median(rivals[OURS].seconds)
    lines = [
        f"\n{case}",
        f"{'':20}{'ms':>9}{'/ ours':>8}{'error':>9}{'compile s':>11}{'buffers MB':>12}",
    ]
    for name, rival in rivals.items():
        median = statistics.median(rival.seconds)
        line = f"{name:20}{median * 1e3:9.1f}{median / ours:8.2f}{rival.error:9.0e}"
        if rival.peak_bytes is not None:
            line += f"{rival.compile_seconds:11.1f}{rival.peak_bytes / 1e6:12.0f}"
        lines.append(line)
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a pattern, as in 'mobile.*training'")
    parser.add_argument("--batch", type=int, nargs="+", help="default: 16, and 1 for inference")
    parser.add_argument("--width", type=float, nargs="+", default=[1.0], choices=(0.5, 1, 1.5, 2))
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--turns", type=int, default=5)
    tuning.add_option(parser)
    options = parser.parse_args()
    if min([options.turns, *(options.batch or [])]) < 1:
        parser.error("--turns and --batch must be positive")
    cases = [
        Case(network, width, batch, training)
        for network in ("shufflenet", "mobilenet", "resnet18")  # The download comes last.
        for training in (False, True)
        for width in options.width
        for batch in options.batch or ([16] if training else [16, 1])
        if network != "resnet18" or (width == 1 and not training)
    ]
    chosen = [case for case in cases if re.search(options.filter, str(case), re.IGNORECASE)]
    if not chosen:
        parser.error(f"the filter matches none of: {', '.join(map(str, cases))}")

    torch.set_num_threads(THREADS)
    print(
        f"jax {jax.__version__}, {jb.isa()}, {THREADS} threads, f32, 224x224; medians",
        *options.tune,
    )
    with tqdm(chosen, unit="case", disable=None) as progress:
        for case in progress:
            progress.set_description(str(case))
            rivals = {
                name: prepare(case, name) for name in (OURS, *filter(case.has, options.peers))
            }
            compare(case, rivals)
            for _ in range(options.turns):
                for rival in rivals.values():
                    take_turn(rival)
            progress.write(report(case, rivals))


if __name__ == "__main__":
    main()

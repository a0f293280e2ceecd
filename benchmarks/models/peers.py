"""The networks in PyTorch, ONNX Runtime and OpenVINO, which take channels-first images."""

import io
import os
import tempfile
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch
from flax import nnx
from onnxruntime import quantization
from torch import nn

from . import parts, torch_transformers, transformers
from .networks import LEARNING_RATE

_FUNCTIONS = {
    parts.identity: nn.Identity,
    jax.nn.relu: lambda: nn.ReLU(inplace=True),
    jax.nn.relu6: lambda: nn.ReLU6(inplace=True),
    jax.nn.silu: lambda: nn.SiLU(inplace=True),
    jax.nn.leaky_relu: nn.LeakyReLU,
    jax.nn.sigmoid: nn.Sigmoid,
    parts.exact_gelu: nn.GELU,
    jnp.tanh: nn.Tanh,
}


class _Call(nn.Module):
    """`function(x, *modules)`."""

    def __init__(self, function: Callable[..., torch.Tensor], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.parts)


def _loaded(module: nn.Module, **values: Any) -> nn.Module:
    for name, value in values.items():
        if value is not None:
            getattr(module, name).data = torch.tensor(np.ascontiguousarray(value[...]))
    return module


def _over_channels(module: nn.Module) -> nn.Module:
    def call(x: torch.Tensor, module: nn.Module) -> torch.Tensor:
        return module(x) if x.ndim == 2 else module(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return _Call(call, module)


def _shuffled(x: torch.Tensor, groups: int) -> torch.Tensor:
    """As torchvision writes it."""
    batch, channels, *size = map(int, x.shape)
    return (
        x.view(batch, groups, channels // groups, *size)
        .transpose(1, 2)
        .contiguous()
        .view(batch, channels, *size)
    )


def _on_second_half(x: torch.Tensor, module: nn.Module) -> torch.Tensor:
    first, second = x.split(int(x.shape[1]) // 2, 1)
    return torch.cat([first, module(second)], 1)


def translated(layer: Any, rank: int) -> nn.Module:
    """For images with `rank` spatial axes."""

    def ranked(name: str) -> Any:
        return getattr(nn, f"{name}{rank}d")

    match layer:
        case transformers.Transformer():
            stem = translated(layer.stem, rank)
            return torch_transformers.Transformer(layer, stem)
        case nnx.Embed():
            embedding = nn.Embedding(layer.num_embeddings, layer.features)
            return _loaded(embedding, weight=layer.embedding)
        case nnx.Sequential():
            return nn.Sequential(*(translated(step, rank) for step in layer.layers))
        case parts.Branches():
            combine = {
                parts.Sum: torch.add,
                parts.Product: torch.mul,
                parts.Concatenation: lambda *both: torch.cat(both, 1),
            }[type(layer)]
            sides = (translated(side, rank) for side in (layer.left, layer.right))
            return _Call(lambda x, left, right: combine(left(x), right(x)), *sides)
        case parts.OnSecondHalf():
            return _Call(_on_second_half, translated(layer.layer, rank))
        case nnx.Conv():
            sizes = layer.in_features, layer.out_features, layer.kernel_size, layer.strides
            conv = ranked("Conv")(
                *sizes,
                layer.padding,
                layer.kernel_dilation,
                layer.feature_group_count,
                layer.use_bias,
            )
            return _loaded(
                conv, weight=np.moveaxis(layer.kernel[...], (-1, -2), (0, 1)), bias=layer.bias
            )
        case nnx.ConvTranspose():
            sizes = layer.in_features, layer.out_features, layer.kernel_size, layer.strides
            conv = ranked("ConvTranspose")(*sizes, (layer.kernel_size[0] - layer.strides[0]) // 2)
            kernel = np.flip(np.asarray(layer.kernel[...]), tuple(range(rank)))
            return _loaded(conv, weight=np.moveaxis(kernel, (-2, -1), (0, 1)), bias=layer.bias)
        case nnx.BatchNorm():
            norm = ranked("BatchNorm")(layer.num_features, layer.epsilon)
            return _loaded(
                norm,
                weight=layer.scale,
                bias=layer.bias,
                running_mean=layer.mean,
                running_var=layer.var,
            )
        case nnx.GroupNorm():
            norm = nn.GroupNorm(layer.num_groups, len(layer.scale), layer.epsilon)
            return _loaded(norm, weight=layer.scale, bias=layer.bias)
        case nnx.LayerNorm():
            norm = nn.LayerNorm(layer.num_features, layer.epsilon)
            return _over_channels(_loaded(norm, weight=layer.scale, bias=layer.bias))
        case nnx.Linear():
            linear = nn.Linear(layer.in_features, layer.out_features)
            return _over_channels(_loaded(linear, weight=layer.kernel[...].T, bias=layer.bias))
        case parts.Scale():
            gain = nn.ParameterList([torch.tensor(np.array(layer.gain[...]))])
            return _over_channels(_Call(lambda x, gain: x * gain[0], gain))
        case parts.Pool():
            return ranked("MaxPool" if layer.function is nnx.max_pool else "AvgPool")(
                layer.size, 2, layer.padding
            )
        case parts.Mean():
            return nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Identity() if layer.keepdims else nn.Flatten()
            )
        case parts.Shuffle():
            return _Call(lambda x: _shuffled(x, layer.groups))
        case parts.PixelShuffle():
            return nn.PixelShuffle(2)
        case parts.Upsample():
            return nn.Upsample(scale_factor=2, mode="bilinear")
    return _FUNCTIONS[layer]()


def _for_inference(model: nn.Module) -> nn.Module:
    """Folds each batch norm into its convolution."""
    for steps in model.eval().modules():
        if isinstance(steps, nn.Sequential) and isinstance(
            steps[1], nn.BatchNorm2d | nn.BatchNorm3d
        ):
            steps[0], steps[1] = nn.utils.fuse_conv_bn_eval(steps[0], steps[1]), nn.Identity()
    return model


def channels_first(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(images, -1, 1))


def torch_call(
    network: nnx.Module, images: np.ndarray, threads: int, *, training: bool, channels_last: bool
) -> Callable[[], Any]:
    """Inference that gives the result, or a training step that gives the loss."""
    torch.set_num_threads(threads)
    model, inputs = translated(network, images.ndim - 2), torch.tensor(channels_first(images))
    if channels_last and images.ndim > 3:
        layout = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
        model, inputs = model.to(memory_format=layout), inputs.contiguous(memory_format=layout)
    if not training:
        model = _for_inference(model)
        return torch.inference_mode()(lambda: model(inputs).movedim(1, -1).numpy())
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def onnx_model(
    network: nnx.Module, images: np.ndarray, *, in_int8: bool = False, dynamic: Sequence[int] = ()
) -> bytes:
    """`dynamic` are the axes of its input whose sizes stay open."""
    model, file = _for_inference(translated(network, images.ndim - 2)), io.BytesIO()
    for module in model.modules():
        module.is_dynamic = bool(dynamic)
    options = {
        "input_names": ["images"],
        "dynamic_axes": {"images": list(dynamic)} if dynamic else None,
    }
    with warnings.catch_warnings(action="ignore"):
        inputs = (torch.tensor(channels_first(images)),)
        torch.onnx.export(model, inputs, file, opset_version=20, dynamo=False, **options)
    return _quantized(file.getvalue(), channels_first(images)) if in_int8 else file.getvalue()


def _quantized(model: bytes, images: np.ndarray) -> bytes:
    """By ONNX Runtime's own tool, in the types that it recommends for x86."""
    batches = iter([{"images": images}])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model)
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, reader, **options)
        return path.read_bytes()


def onnx_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads still spin within a run, but not on into a rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_call(
    network: nnx.Module, images: np.ndarray, threads: int, *, in_int8: bool = False
) -> Callable[[], Any]:
    session = onnx_session(onnx_model(network, images, in_int8=in_int8), threads)
    inputs = {"images": channels_first(images)}
    return lambda: np.moveaxis(session.run(None, inputs)[0], 1, -1)


def openvino_call(
    network: nnx.Module,
    images: np.ndarray,
    threads: int,
    *,
    in_f32: bool = True,
    in_int8: bool = False,
) -> Callable[[], Any]:
    import openvino  # Only where it is one of the peers.

    core = openvino.Core()
    options = {
        **({"INFERENCE_PRECISION_HINT": "f32"} if in_f32 else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    model = core.compile_model(
        core.read_model(onnx_model(network, images, in_int8=in_int8)), "CPU", options
    )
    request, inputs = model.create_infer_request(), [channels_first(images)]
    return lambda: np.moveaxis(
        request.infer(inputs, share_inputs=True, share_outputs=True)[0], 1, -1
    )

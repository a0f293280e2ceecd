"""The transformers in PyTorch, as its own models write them, for export to ONNX."""

from typing import Any

import numpy as np
import torch
from torch import nn

from . import transformers
from .parts import exact_gelu


def _parameter(value: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.ascontiguousarray(value[...])))


def _linear(layer: Any) -> nn.Linear:
    kernel = np.asarray(layer.kernel[...]).reshape(-1, layer.bias[...].size)
    linear = nn.Linear(*kernel.shape)
    linear.weight, linear.bias = _parameter(kernel.T), _parameter(layer.bias[...].ravel())
    return linear


def _norm(layer: Any) -> nn.LayerNorm:
    norm = nn.LayerNorm(layer.num_features, layer.epsilon)
    norm.weight, norm.bias = _parameter(layer.scale), _parameter(layer.bias)
    return norm


class Block(nn.Module):
    is_dynamic = False  # Whether an export leaves the batch and the tokens open.

    def __init__(self, block: transformers.Block) -> None:
        super().__init__()
        self.heads = block.query.out_features
        self.projections = nn.ModuleList(map(_linear, (block.query, block.key, block.value)))
        self.out, self.norms = _linear(block.out), nn.ModuleList(map(_norm, block.norms))
        gelu = nn.GELU("none" if block.activation is exact_gelu else "tanh")
        self.expand = nn.Sequential(_linear(block.wide), gelu, _linear(block.narrow))
        self.cache = nn.ParameterList(_parameter(x[...].swapaxes(1, 2)) for x in block.cache)

    def attend(self, x: torch.Tensor, **masks: Any) -> torch.Tensor:
        shape = x.shape if self.is_dynamic else [int(size) for size in x.shape]
        q, k, v = (
            each(x).view(*shape[:2], *self.heads).transpose(1, 2) for each in self.projections
        )
        if len(self.cache):
            k, v = (torch.cat(pair, 2) for pair in zip(self.cache, (k, v)))
        y = nn.functional.scaled_dot_product_attention(q, k, v, **masks)
        return self.out(y.transpose(1, 2).reshape(shape))


class Transformer(nn.Module):
    def __init__(self, model: transformers.Transformer, stem: nn.Module) -> None:
        super().__init__()
        self.stem, self.gives, self.is_bert = stem, model.gives, model.is_bert
        self.positions, self.norm = _parameter(model.positions), _norm(model.norm)
        self.blocks = nn.ModuleList(map(Block, model.blocks))
        if self.gives == "classes":
            self.first, self.head = _parameter(model.first), _linear(model.head)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        x = self.stem(inputs)
        x = x.flatten(2).transpose(1, 2) if inputs.is_floating_point() else x
        if self.gives == "classes":
            x = torch.cat([self.first.expand(int(x.shape[0]), 1, -1), x], 1)
        x = x + (self.positions[: x.shape[1]] if self.blocks[0].is_dynamic else self.positions)
        x = self.norm(x) if self.is_bert else x
        masks: dict[str, Any] = {"is_causal": self.gives == "word" and int(x.shape[1]) > 1}
        if self.is_bert:  # A boolean one would be exported with a test of all scores for NaN.
            masks["attn_mask"] = (inputs == 0)[:, None, None] * torch.finfo(x.dtype).min
        for block in self.blocks:
            first, second = block.norms
            if self.is_bert:
                x = first(x + block.attend(x, **masks))
                x = second(x + block.expand(x))
            else:
                x = x + block.attend(first(x), **masks)
                x = x + block.expand(second(x))
        if self.gives == "classes":
            return self.head(self.norm(x[:, 0]))
        if self.gives == "word":
            return nn.functional.linear(self.norm(x[:, -1]), self.stem.weight)
        x = x if self.is_bert else self.norm(x)
        return x.mean(1) if self.gives == "mean" else x.flatten(1)

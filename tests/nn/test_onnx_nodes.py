"""ONNX's own test cases for its convolutions and pools."""

import functools
import importlib

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case import node

from jax_blocked import nn

pytestmark = [pytest.mark.any_jax, pytest.mark.slow]

AUTO_PADDING = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", b"VALID": "VALID"}


class Options:
    def __init__(self, attributes, window):
        self.get, rank = attributes.get, len(window)
        self.strides = np.array(self.get("strides", [1] * rank))
        self.dilation = np.array(self.get("dilations", [1] * rank))
        self.reach = (np.array(window) - 1) * self.dilation + 1
        self.pads = np.reshape(self.get("pads", [0] * 2 * rank), (2, rank)).T
        self.auto = AUTO_PADDING.get(self.get("auto_pad"))
        self.steps = {"strides": self.strides, "dilation": self.dilation}


def conv(attributes, x, weights, bias=None):
    options = Options(attributes, weights.shape[2:])
    kernel = weights.transpose(*range(2, weights.ndim), 1, 0)
    padding = options.auto or options.pads
    return nn.conv(
        x, kernel, bias, padding=padding, groups=options.get("group", 1), **options.steps
    )


def conv_transpose(attributes, x, weights, bias=None):
    window, size = weights.shape[2:], np.array(x.shape[1:-1])
    options, groups = Options(attributes, window), attributes.get("group", 1)
    grouped = np.flip(weights, range(2, weights.ndim)).reshape(
        groups, -1, weights.shape[1], np.prod(window)
    )
    kernel = grouped.transpose(3, 1, 0, 2).reshape(*window, len(weights) // groups, -1)
    whole = (size - 1) * options.strides + options.reach + options.get("output_padding", 0)
    crop_low, crop_high = options.pads.T
    if options.auto or options.get("output_shape"):
        total = whole - options.get("output_shape", size * options.strides)
        crop_low = np.maximum(total // 2 if options.auto == "SAME" else total - total // 2, 0)
        crop_high = total - crop_low
    padding = options.reach - 1 - np.array([crop_low, crop_high - options.get("output_padding", 0)])
    steps = {"input_dilation": options.strides, "dilation": options.dilation}
    return nn.conv(x, kernel, bias, padding=padding.T, groups=groups, **steps)


def pool(function, attributes, x):
    window = attributes.get("kernel_shape", x.shape[1:-1])
    options = Options(attributes, window)
    if function is nn.avg_pool:
        function = functools.partial(
            function, count_include_pad=options.get("count_include_pad", 0)
        )
    if options.get("ceil_mode"):  # This moves the high end to that of the last window.
        size, (low, high) = np.array(x.shape[1:-1]), options.pads.T
        last = -((options.reach - size - low - high) // options.strides) * options.strides
        last -= options.strides * (last >= size + low)
        options.pads[:, 1] = last + options.reach - size - low
    return function(x, window, padding=options.auto or options.pads, **options.steps)


OPERATORS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": lambda *args: pool(nn.max_pool, *args),
    "GlobalMaxPool": lambda *args: pool(nn.max_pool, *args),
    "AveragePool": lambda *args: pool(nn.avg_pool, *args),
    "GlobalAveragePool": lambda *args: pool(nn.avg_pool, *args),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(operator):
    # Importing a module registers its cases. The public collector would make those of all.
    importlib.import_module(f"{node.__name__}.{operator.lower()}")
    cases = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == operator]
    assert len(cases) >= 2
    for case in cases:
        attributes = {
            a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute
        }
        (x, *weights), (expected, *_indices) = case.data_sets[0]
        y = np.asarray(OPERATORS[operator](attributes, np.moveaxis(x, 1, -1), *weights))
        np.testing.assert_allclose(
            np.moveaxis(y, -1, 1), expected, case.rtol, 1e-6, err_msg=case.name, strict=True
        )

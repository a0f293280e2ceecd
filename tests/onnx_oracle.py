"""Runs one operator in ONNX Runtime, on any dtype that ONNX has."""

import ctypes

import jax
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


def run(operator, inputs, dtype, **attributes):
    """The result's bytes, in which ONNX packs the types under a byte."""
    names = [f"x{index}" for index in range(len(inputs))]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **attributes)],
        operator,
        [],
        [
            helper.make_tensor_value_info(
                "y", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
            )
        ],
        [numpy_helper.from_array(np.asarray(x), name) for x, name in zip(inputs, names)],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    [y] = session.run_with_ort_values(None, {})
    bits = int(np.prod(y.shape())) * jax.dtypes.itemsize_bits(np.dtype(dtype))
    return ctypes.string_at(y.data_ptr(), (bits + 7) // 8)

"""oneDNN's reorder and shuffle through ctypes: a peer for benchmarks and an oracle for tests.

Tags are generic ("aBcd16b") and are parsed by oneDNN itself. Buffers are used in place.
"""

import ctypes
import ctypes.util
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

_DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CPU_ENGINE, _IN_ORDER_STREAM, _FORWARD_TRAINING = 1, 1, 64
_ARG_SRC, _ARG_DST, _ARG_DIFF_SRC, _ARG_DIFF_DST = 1, 17, 129, 145
_ARG_SCALES, _ARG_ZERO_POINTS = 4096, 8192  # Combined with the argument that they apply to.
_MAX_RANK = 12
_UNIMPLEMENTED = 3

_Buffer = tuple[int, np.ndarray, ctypes.c_void_p]  # Its role, its bytes and their description.


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


@functools.cache
def load() -> ctypes.CDLL:
    """The library at $ONEDNN_LIBRARY, else the system's. Raises OSError if there is none.

    conda-forge's build needs the libstdc++ beside it. Name that in $LD_PRELOAD, because importing
    NumPy loads the system's older one.
    """
    path = os.environ.get("ONEDNN_LIBRARY") or ctypes.util.find_library("dnnl")
    if not path:
        raise OSError("oneDNN was not found; set ONEDNN_LIBRARY to the path of libdnnl")
    library = ctypes.CDLL(path)
    library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    library.dnnl_status2str.restype = ctypes.c_char_p
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return library


def version() -> str:
    return ".".join(map(str, load().dnnl_version().contents))


def _call(function: str, *args: Any) -> None:
    if status := getattr(load(), f"dnnl_{function}")(*args):
        error = NotImplementedError if status == _UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{function}: {load().dnnl_status2str(status).decode()}")


def _create(kind: str, function: str, *args: Any) -> ctypes.c_void_p:
    """A handle that destroys its object when it is collected."""
    handle = ctypes.c_void_p()
    _call(function, ctypes.byref(handle), *args)
    destroy = getattr(load(), f"dnnl_{kind}_destroy")
    weakref.finalize(handle, destroy, ctypes.c_void_p(handle.value)).atexit = False
    return handle


@functools.cache
def _engine() -> ctypes.c_void_p:
    return _create("engine", "engine_create", _CPU_ENGINE, ctypes.c_size_t(0))


def _describe(shape: Sequence[int], dtype: np.dtype, tag: str) -> ctypes.c_void_p:
    if dtype.name not in _DATA_TYPES:
        raise TypeError(f"oneDNN takes {', '.join(_DATA_TYPES)}, not {dtype}")
    dims = (ctypes.c_int64 * _MAX_RANK)(*shape)
    arguments = (len(shape), dims, _DATA_TYPES[dtype.name], tag.encode())
    return _create("memory_desc", "memory_desc_create_with_string_tag", *arguments)


def _wrap(array: np.ndarray, descriptor: ctypes.c_void_p) -> ctypes.c_void_p:
    needed = load().dnnl_memory_desc_get_size(descriptor)
    if array.nbytes != needed or not array.flags.c_contiguous:
        raise ValueError(f"oneDNN needs {needed} contiguous bytes; the array has {array.nbytes}")
    address = ctypes.c_void_p(array.ctypes.data)
    return _create("memory", "memory_create", descriptor, _engine(), address)


def _output(out: np.ndarray | None, descriptor: ctypes.c_void_p, dtype: np.dtype) -> np.ndarray:
    size = load().dnnl_memory_desc_get_size(descriptor)
    return np.zeros(size, np.uint8).view(dtype) if out is None else out


class Primitive:
    """A primitive that is bound to its buffers. Calling it runs it and returns the flat output."""

    def __init__(self, descriptor: ctypes.c_void_p, *buffers: _Buffer) -> None:
        """The output is the last of `buffers`."""
        roles, self._arrays, descriptors = zip(*buffers)
        self._memories = list(map(_wrap, self._arrays, descriptors))
        self._out = self._arrays[-1].reshape(-1)
        self._arguments = (_Argument * len(buffers))(*zip(roles, self._memories))
        self._primitive = _create("primitive", "primitive_create", descriptor)
        self._stream = _create("stream", "stream_create", _engine(), _IN_ORDER_STREAM)

    def __call__(self) -> np.ndarray:
        _call(
            "primitive_execute", self._primitive, self._stream, len(self._arrays), self._arguments
        )
        _call("stream_wait", self._stream)
        return self._out


def prepare_reorder(
    src: np.ndarray,
    shape: Sequence[int],
    src_tag: str,
    dst_tag: str,
    out: np.ndarray | None = None,
    *,
    dtype: Any = None,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
) -> Primitive:
    """A reorder into `dtype`, which defaults to that of `out`, or else of `src`.

    `scale` and the whole `zero_point` are scalars, or vectors along `axis`. They quantize into an
    integer `dtype`, and dequantize into any other. Raises NotImplementedError where oneDNN has no
    such reorder.
    """
    dtype = np.dtype(dtype or (src if out is None else out).dtype)
    src_desc, dst_desc = _describe(shape, src.dtype, src_tag), _describe(shape, dtype, dst_tag)
    attributes = _create("primitive_attr", "primitive_attr_create")
    side = _ARG_DST if np.issubdtype(dtype, np.integer) else _ARG_SRC
    buffers = [(_ARG_SRC, src, src_desc)]
    for name, role, values, kind in (
        ("scales", _ARG_SCALES, scale, np.float32),
        ("zero_points", _ARG_ZERO_POINTS, zero_point, np.int32),
    ):
        if values is not None:
            mask = 1 << axis % len(shape) if np.ndim(values) else 0
            _call(f"primitive_attr_set_{name}_mask", attributes, side, mask)
            vector = np.array(values, ndmin=1).astype(kind, casting="same_kind")
            buffers.append((role | side, vector, _describe(vector.shape, vector.dtype, "a")))
    arguments = (src_desc, _engine(), dst_desc, _engine(), attributes)
    descriptor = _create("primitive_desc", "reorder_primitive_desc_create", *arguments)
    return Primitive(descriptor, *buffers, (_ARG_DST, _output(out, dst_desc, dtype), dst_desc))


def prepare_shuffle(
    src: np.ndarray,
    shape: Sequence[int],
    tag: str,
    axis: int,
    group_size: int,
    backward: bool = False,
    out: np.ndarray | None = None,
) -> Primitive:
    desc = _describe(shape, src.dtype, tag)
    out = _output(out, desc, src.dtype)
    shared = (desc, desc, axis, ctypes.c_int64(group_size))
    arguments = (_engine(), _FORWARD_TRAINING, *shared, None)
    forward = _create("primitive_desc", "shuffle_forward_primitive_desc_create", *arguments)
    if not backward:
        return Primitive(forward, (_ARG_SRC, src, desc), (_ARG_DST, out, desc))
    arguments = (_engine(), *shared, forward, None)
    descriptor = _create("primitive_desc", "shuffle_backward_primitive_desc_create", *arguments)
    return Primitive(descriptor, (_ARG_DIFF_DST, src, desc), (_ARG_DIFF_SRC, out, desc))


def reorder(
    src: np.ndarray,
    shape: Sequence[int],
    src_tag: str,
    dst_tag: str,
    out: np.ndarray | None = None,
    **conversion: Any,
) -> np.ndarray:
    """`src`, which holds a tensor of logical `shape` as `src_tag`, stored as `dst_tag`."""
    return prepare_reorder(src, shape, src_tag, dst_tag, out, **conversion)()


def shuffle(
    src: np.ndarray,
    shape: Sequence[int],
    tag: str,
    axis: int,
    group_size: int,
    backward: bool = False,
) -> np.ndarray:
    """oneDNN's shuffle of `src`. `group_size` is the axis's size over PyTorch's `groups`."""
    return prepare_shuffle(src, shape, tag, axis, group_size, backward)()

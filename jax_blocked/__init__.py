"""Blocked tensor layouts for JAX: they change where elements are stored, never what they are."""

from jax_blocked import nn, primitives
from jax_blocked._array.array import BlockedArray
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.layout import Layout
from jax_blocked._layout.reshape_rules import infer_reshape
from jax_blocked._layout.shapes import Bounded
from jax_blocked._moves.buffer import from_buffer
from jax_blocked._moves.map_rows import map_rows
from jax_blocked._moves.permute import concatenate, shuffle, shuffle_parts, split
from jax_blocked._moves.pixel_shuffle import depth_to_space, space_to_depth
from jax_blocked._moves.quantize import dequantize, quantize
from jax_blocked._moves.reorder import to_blocked, to_dense
from jax_blocked._moves.reshape import reshape, reshape_like, view
from jax_blocked._moves.sizes import with_sizes
from jax_blocked._moves.slice import pad
from jax_blocked._moves.transpose import transpose
from jax_blocked._rewrite.explain import explain
from jax_blocked._rewrite.optimize import apply, optimize
from jax_blocked._stored_names import publish as _publish
from jax_blocked._xla.extension import export_checks, isa
from jax_blocked._xla.portable import portable

__version__ = "0.1.0"

__all__ = [
    "BlockedArray",
    "Bounded",
    "Layout",
    "LayoutError",
    "ShapeError",
    "apply",
    "concatenate",
    "depth_to_space",
    "dequantize",
    "explain",
    "export_checks",
    "from_buffer",
    "infer_reshape",
    "isa",
    "map_rows",
    "nn",
    "optimize",
    "pad",
    "portable",
    "primitives",
    "quantize",
    "reshape",
    "reshape_like",
    "shuffle",
    "shuffle_parts",
    "space_to_depth",
    "split",
    "to_blocked",
    "to_dense",
    "transpose",
    "view",
    "with_sizes",
]

_publish(__name__)

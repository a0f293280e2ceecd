"""Linear quantization, in the pass that changes the layout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.tensor import Tensor, pack, pack_like, unpack
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import Layout, require_rank
from jax_blocked._moves.check import Checked, check
from jax_blocked._moves.convert import as_dtype
from jax_blocked._moves.grain import Grain, is_real
from jax_blocked._moves.reorder import plan, relaid
from jax_blocked._moves.replay import replayed
from jax_blocked._moves.scaling import Dequantize, Quantize, Scaling, working_dtype
from jax_blocked._moves.slice import with_extent
from jax_blocked._xla.sharding import partitions


@replayed
def quantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: Any,
    axis: int | None = None,
    block_size: int | None = None,
    layout: Layout | str | None = None,
) -> Any:
    """ONNX's `QuantizeLinear`: `saturate(round(x / scale) + zero_point)`, with ties to even.

    NaN stays NaN in a type that has it, and otherwise gives `zero_point`. The derivative is zero.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        scale: A scalar, or a vector along `axis`. It may be traced.
        zero_point: Likewise. For an integer `dtype` it is one of that type's values.
        dtype: An integer type, or a floating one of at most 8 bits, which rounds after the sum.
        axis: The axis that the vectors run along.
        block_size: How many consecutive entries along `axis` share a scale. In place of a vector,
            `scale` then has the shape of `x`, with one entry for each block along `axis`.
        layout: The result's. Without it, that of `x` is kept.

    Returns:
        The quantized array, blocked if `x` is or if `layout` is given. Its padding is zero bits,
        and not the zero point.

    Raises:
        ShapeError: If `scale` or `zero_point` has another shape, or `axis` is out of range.
        TypeError: If a type is none of the above, or `x` is complex.
        ValueError: If `zero_point` is fractional or out of range.
        jax.errors.JaxRuntimeError: On CPU, if a traced one is out of range. Elsewhere it is
            clamped, and `checkify` reports it before JAX 0.12.2.
        LayoutError: If `layout` is unknown, or owns more axes than `x` has.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> x = jnp.array([0.25, 0.75, 100.0])
        >>> jb.quantize(x, 0.5, 10, dtype=jnp.int8, layout="A4a").data.tolist()
        [[10, 12, 127, 0]]
    """
    dtype = as_dtype(dtype, "quantize")
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if not is_integer and not (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1):
        raise TypeError(
            f"quantize: dtype must be an integer type, or a floating one of at most 8 bits, got "
            f"{dtype}. To convert without a scale, pass dtype to to_blocked or to_dense."
        )
    tensor = _unpack_real(x, "quantize")
    working = working_dtype(tensor.data.dtype, dtype)
    grain = Grain.of(tensor.form, axis, block_size, "quantize")
    scale = grain.given(scale, "scale").astype(working)
    zero_point = grain.given(zero_point, "zero_point")
    if is_integer:
        zero_point = _as_value_of(dtype, zero_point)
    if not is_integer or dtype.itemsize < 4:
        zero_point = zero_point.astype(working)
    return _scaled(Quantize, x, tensor, (scale, zero_point), dtype, grain, layout)


@replayed
def dequantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: Any = jnp.float32,
    axis: int | None = None,
    block_size: int | None = None,
    layout: Layout | str | None = None,
) -> Any:
    """`(x - zero_point) * scale`: ONNX's `DequantizeLinear`, and an image's normalization.

    It is differentiable in each argument that is floating.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array, of integers or floats.
        scale: A scalar, or a vector along `axis`. It may be traced.
        zero_point: Likewise. It may be fractional.
        dtype: The floating type that the result is rounded to.
        axis: The axis that the vectors run along.
        block_size: How many consecutive entries along `axis` share a scale. In place of a vector,
            `scale` then has the shape of `x`, with one entry for each block along `axis`.
        layout: The result's. Without it, that of `x` is kept.

    Returns:
        The floating array, blocked if `x` is or if `layout` is given.

    Raises:
        ShapeError: If `scale` or `zero_point` has another shape, or `axis` is out of range.
        TypeError: If `dtype` is not floating, or an argument is complex.
        LayoutError: If `layout` is unknown, or owns more axes than `x` has.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> pixel = jnp.array([0, 255], jnp.uint8)
        >>> jb.dequantize(pixel, [1, 2], 127.5, axis=0).tolist()
        [-127.5, 255.0]
    """
    dtype = as_dtype(dtype, "dequantize")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dequantize: dtype must be floating, got {dtype}; for that, use quantize")
    tensor = _unpack_real(x, "dequantize")
    working = working_dtype(tensor.data.dtype, dtype)
    grain = Grain.of(tensor.form, axis, block_size, "dequantize")
    scale = grain.given(scale, "scale").astype(working)
    zero_point = grain.given(zero_point, "zero_point")
    source = tensor.data.dtype
    if not jnp.issubdtype(source, jnp.integer) or source.itemsize < working.itemsize:
        zero_point = zero_point.astype(working)
        return _scaled(Dequantize, x, tensor, (scale, zero_point), dtype, grain, layout)

    # The working type would round these integers, so the whole part is subtracted first.
    whole, rest = _whole_and_rest(zero_point, source)
    if isinstance(rest, np.ndarray | np.generic) and not rest.any():
        return _scaled(Dequantize, x, tensor, (scale, whole), dtype, grain, layout)
    centered = _scaled(Dequantize, x, tensor, (np.ones((), working), whole), working, grain, None)
    return dequantize(
        centered, scale, rest, dtype=dtype, axis=axis, block_size=block_size, layout=layout
    )


def _unpack_real(x: Any, operation: str) -> Tensor:
    tensor = unpack(x, operation)
    if not is_real(tensor.data.dtype):
        raise TypeError(f"{operation}: x must hold integers or floats, got {tensor.data.dtype}")
    return tensor


def _fits(integers: Any, dtype: np.dtype) -> bool:
    """Whether `dtype` has every value of their type."""
    source, limits = jnp.iinfo(integers.dtype), jnp.iinfo(dtype)
    return limits.min <= source.min and source.max <= limits.max


def _clamped(values: Any, dtype: Any) -> Any:
    """The nearest numbers of their own type that lie within the integer type `dtype`."""
    limits, is_integer = jnp.iinfo(dtype), jnp.issubdtype(values.dtype, jnp.integer)
    if is_integer:
        source = jnp.iinfo(values.dtype)
        ends = [max(limits.min, source.min), min(limits.max, source.max)]
    else:
        ends = [limits.min, np.nextafter(*np.array([limits.max + 1, 0], values.dtype))]
    return values.clip(*np.array(ends, values.dtype))


def _whole_and_rest(zero_point: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """A value of the integer `dtype`, and what it leaves of the zero point, exactly."""
    if jnp.issubdtype(zero_point.dtype, jnp.integer):
        if _fits(zero_point, dtype):
            return zero_point.astype(dtype), np.zeros(())
        whole = _clamped(zero_point, dtype).astype(dtype)
    else:
        zero_point = zero_point.astype(np.float32) if zero_point.itemsize < 4 else zero_point
        with np.errstate(invalid="ignore"):  # NaN is left in the rest.
            whole = _clamped(zero_point, dtype).astype(dtype)
    return whole, zero_point - whole.astype(zero_point.dtype)


def _as_value_of(dtype: np.dtype, zero_point: Any) -> Any:
    """The zero point in the integer `dtype`, which has to hold it."""
    limits = jnp.iinfo(dtype)
    if isinstance(zero_point, jax.core.Tracer):
        if not jnp.issubdtype(zero_point.dtype, jnp.integer):
            raise TypeError(
                f"quantize: zero_point must be an integer for {dtype}, got the traced value "
                f"{jax.typeof(zero_point)}. Round it, and convert it with astype."
            )
        return (zero_point if _fits(zero_point, dtype) else _checked(zero_point, dtype)).astype(
            dtype
        )
    values = np.asarray(zero_point)
    for value in set(values.ravel().tolist()):
        if not limits.min <= value <= limits.max or value != int(value):
            raise ValueError(
                f"quantize: zero_point must be an integer in {limits.min}..{limits.max} for "
                f"{dtype}, got {value}"
            )
    return values if dtype.itemsize < 4 else values.astype(dtype)


def _checked(zero_point: jax.Array, dtype: np.dtype) -> jax.Array:
    """Fails at run time, as a bad size does. Where nothing can fail, it is clamped."""
    clamped = _clamped(zero_point, dtype)
    is_bad = clamped != zero_point
    # A check takes int32, so it gets an empty range in place of the type's.
    shown = _clamped(zero_point, np.int32).astype(np.int32)
    low, high = jnp.where(is_bad, 1, shown), jnp.where(is_bad, 0, shown)
    passed = check(Checked.ZERO_POINT, 0, shown, low, high) == shown
    return jnp.where(passed | is_bad, clamped, 0)  # Or else XLA would drop the check.


def _scaled(
    kind: type[Scaling],
    x: Any,
    tensor: Tensor,
    values: tuple[Any, Any],
    dtype: np.dtype,
    grain: Grain,
    layout: Layout | str | None,
) -> Any:
    stored = tensor.form.layout if layout is None else Layout(layout)
    require_rank(stored, tensor.form.ndim, grain.operation)
    axis = grain.axis or 0
    # A shard could end inside a block, which no view of the blocks can say.
    is_sharded = any(partitions(jax.typeof(tensor.data))[axis:])
    # Two more moves cost less than a scale for each element.
    lacking = 0 if is_sharded or not any(value.ndim for value in values) else grain.lacking
    if lacking:
        tensor = with_extent(tensor, axis, tensor.form.extents[axis] + lacking)
    target = Form(stored, tensor.form.shape)
    source, inner, tables = grain._replace(form=tensor.form).tables(values, target, is_sharded)
    if source != tensor.form:
        tensor = Tensor(lax.reshape(tensor.data, source.stored_shape), source)
    result = relaid(tensor, *plan(kind, source, inner, tensor.data.dtype, dtype), *tables)
    if result.form != target:
        result = Tensor(lax.reshape(result.data, target.stored_shape), target)
    if lacking:
        result = with_extent(result, axis, grain.form.extents[axis])
    return pack_like(x, result) if layout is None else pack(*result)

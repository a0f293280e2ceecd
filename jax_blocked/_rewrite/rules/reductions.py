"""Rules for reductions. Whole axes of the source go first, and what is left is small and dense."""

import jax
import jax.numpy as jnp

from jax_blocked._array.tensor import pack
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import call, converted, has_kernels, spatial_axes, summed
from jax_blocked._rewrite.values.value import Operand, Value, blocked


@rule("reduce_sum", "reduce_max", "reduce_min")
def _reduce(node: Node, operand: Operand) -> Value | Node | None:
    x = blocked(operand)
    if x is None or not jnp.issubdtype(node.dtype, jnp.floating):
        return None
    source, form, axes = x.source, x.source.form, node.params["axes"]
    # `einsum` drops an axis of size 1 so.
    if node.inputs[0].name in ("reshape", "broadcast_in_dim") and all(
        x.shape[axis] == 1 for axis in axes
    ):
        return x.reshaped(node.shape)
    kept = {d.axis for axis, digits in enumerate(x.view.axes) if axis not in axes for d in digits}
    whole = [axis for axis in range(form.ndim) if axis not in kept]
    partial = any(d.axis in kept for axis in axes for d in x.view.axes[axis])
    # Ties share the gradient of an extreme evenly, which they would not in two steps.
    if all(form.shape[axis] == 1 for axis in whole) or (partial and node.name != "reduce_sum"):
        return None
    has_kernel = (
        node.name == "reduce_sum" and has_kernels(source) and set(spatial_axes(form)) <= set(whole)
    )
    if has_kernel:
        spatial = spatial_axes(form)
        by_example = not set(range(spatial.start)) <= set(whole)
        whole = list(range(spatial.start * by_example, spatial.stop))
        source = converted(summed(source, by_example=by_example), node.dtype)

    def reduced(data: jax.Array) -> jax.Array:
        if has_kernel:
            return jax.lax.expand_dims(data, whole)
        return getattr(pack(data, form), node.name.removeprefix("reduce_"))(whole, keepdims=True)

    found = call(reduced, [source], form.collapsed(whole).shape)
    view = x.view.mapped(lambda digit: None if digit.axis in whole else digit)
    return node.on([Value(found, view).by_lax()])

"""Gives post-ops to the stages before them, and joins stages that gain by running together."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from jax_blocked._nn.derivatives import is_remade, steps
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.norms import Identity
from jax_blocked._nn.post_ops import MOST_POST_OPS, By, PostOps
from jax_blocked._nn.shuffle import Shuffle
from jax_blocked._nn.stages import Stage, Stages, calls
from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.graph.match import Pattern, rewritten
from jax_blocked._rewrite.passes.moments import with_moments
from jax_blocked._rewrite.values.nodes import giving, has_kernels, one_image

_MOST_STAGES = 16
_KNOWING = Identity | IntegerConv  # These know each example and pixel, and round to 8 bits.


def fuse(graph: Graph) -> Graph:
    shuffle = Pattern("join", [Pattern("stages")])
    rewrites = [(Pattern("post_op"), _post_op), (Pattern("stages"), _stage), (shuffle, _shuffle)]
    return rewritten(with_moments(graph), [*rewrites, (Pattern("rounded"), _rounded)])


def _stages_before(node: Node) -> Stages:
    """Those that give its image, if nothing else reads that."""
    x = node.inputs[0]
    return x.params["stages"] if x.name == "stages" and len(x.users) == 1 else ()


def _post_op(node: Node) -> Node:
    op, (x, *operand), before = node.params["op"], node.inputs, _stages_before(node)
    together = node.params.get("together", PostOps([op]))
    by_example = any(each.by >= By.EXAMPLE for each in together.arithmetic)
    # Remaking a pass for the gradient may add a post-op.
    has_room = before and len(before[-1].post_ops) + len(together) < MOST_POST_OPS
    if not has_room or (by_example and not isinstance(before[-1].op, _KNOWING)):
        before = (_noted(Stage(Identity(one_image(x.form))), node),)
        x = node.but(name="stages", inputs=[x])
    post_ops = PostOps((*before[-1].post_ops, op))
    if any(earlier.by == By.EXAMPLE for earlier in post_ops.arithmetic):
        post_ops = post_ops.with_vectors(By.EXAMPLE)
    stages = *before[:-1], dataclasses.replace(before[-1], post_ops=post_ops)
    return x.but(inputs=[*x.inputs, *operand], params={"stages": stages}, users=node.users)


def _rounded(node: Node) -> Node:
    post_ops, (x, *operands), before = node.params["post_ops"], node.inputs, _stages_before(node)
    if before and isinstance(before[-1].op, _KNOWING):
        last = before[-1]
        keeps_types = x.dtype == jnp.float32 or not last.post_ops.takes_image
        if keeps_types and len(last.post_ops) + len(post_ops) <= MOST_POST_OPS:
            last = dataclasses.replace(last, post_ops=PostOps(last.post_ops + post_ops))
            params = {"stages": (*before[:-1], last)}
            return giving(
                x.but(inputs=[*x.inputs, *operands], params=params, users=node.users), node.dtype
            )
    stage = Stage(Identity(one_image(x.form)), post_ops, dtype=np.dtype(node.dtype))
    return _stage(node.but(name="stages", params={"stages": (stage,)}))


def _stage(node: Node) -> Node:
    stage = _noted(node.params["stages"][0], node)
    return _appended(node, stage) or node.but(params={"stages": (stage,)})


def _shuffle(node: Node) -> Node | None:
    if not has_kernels(node) or node.params["axis"] != node.form.ndim - 1:
        return None
    return _appended(
        node, _noted(Stage(Shuffle(one_image(node.form), node.params["groups"])), node)
    )


def _appended(node: Node, stage: Stage) -> Node | None:
    before = _stages_before(node)
    if not before or len(before) == _MOST_STAGES:
        return None
    last = before[-1]
    is_pass = isinstance(last.op, Identity) or not last.post_ops.activation.shows_in_result
    saves_memory = is_pass and not last.gives_integers and is_remade(steps(last)[-1], stage)
    inputs = [*node.inputs[0].inputs, *node.inputs[1:]]
    if not saves_memory and len(calls((*before, stage), inputs[0].dtype)[-1]) == 1:
        return None
    return node.but(name="stages", inputs=inputs, params={"stages": (*before, stage)})


def _noted(stage: Stage, node: Node) -> Stage:
    return dataclasses.replace(stage, note=stage.note._replace(source_info=node.origin))

"""Lets a layer write its result over a residual that nothing needs afterwards.

Integer layers are so quick that they wait for their f32 residuals. This spares a second image.
"""

from __future__ import annotations

import dataclasses

from jax_blocked._nn.stages import last_image
from jax_blocked._rewrite.graph.graph import Graph, Node


def in_place(graph: Graph) -> Graph:
    return graph.mapped(_overwriting)


def _overwriting(old: Node, node: Node) -> Node | None:
    if node.name != "stages" or not node.params["stages"][-1].can_overwrite:
        return None
    *before, last = stages = node.params["stages"]
    image = old.inputs[last_image(stages)]
    # XLA would copy what is read later, and what may be the caller's array.
    if image.name != "stages" or not _reads_last(old, image):
        return None
    return node.but(params={"stages": (*before, dataclasses.replace(last, in_place=True))})


def _reads_last(node: Node, image: Node) -> bool:
    """Whether it reads the image once, and waits for all others that do."""
    awaited, waiting = set[Node](), [node]
    while waiting:
        found = {x for x in waiting.pop().inputs if x.age > image.age} - awaited
        awaited |= found
        waiting += found
    return [user for user in image.users if user not in awaited] == [node]

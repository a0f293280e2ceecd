from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def targets() -> dict[str, dict[str, object]]: ...
def isa() -> str: ...
def cap_isa(name: str) -> None: ...
def features() -> list[str]: ...
def disable_feature(name: str) -> None: ...
def tuning() -> dict[str, int]: ...
def set_tuning(name: str, value: int) -> None: ...
def cpus() -> int:
    """How many the process can keep busy, by its affinity and its quota."""

def take_records() -> list[list[list[float]]]:
    """Under `modelled_threads`, each task's seconds: by parallel loop, and then by thread."""

def chain_length(stages: Sequence[int], size: Sequence[int], is_narrow: bool) -> int:
    """How many of the first records should run in one call, on an image of this spatial size.

    A narrow image is in bf16 or f16. With no buffer to show it, a convolution of a dense image must
    have the field `dense`.
    """

def packed_block(stage: Sequence[int]) -> int:
    """The block of outputs in which a convolution's constant weights should be packed, or 0."""

def pairs_inputs(stage: Sequence[int]) -> bool:
    """Whether a convolution of bf16 images should have its weights packed in pairs, in bf16.

    It does not see the window, which must have no input dilation.
    """

def microkernel(stage: Sequence[int]) -> str:
    """The row of the table that a convolution would run on now."""

def reorder(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    width: int,
    source_descriptor: Sequence[int],
    target_descriptor: Sequence[int],
) -> None:
    """Reorders one tensor on the host. Its elements have `width` bytes."""

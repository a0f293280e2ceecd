"""The benchmarks build C++ of their own on the package's headers, which can break unseen."""

import pytest

from benchmarks.movement.limit import copy_rival


@pytest.mark.slow
def test_the_copy_builds_and_copies(on_cpu):
    # Each method's result is checked before one is chosen.
    assert copy_rival(1 << 20).form in ("memcpy", "vector loop", "streaming")

"""Reorder, shuffle and reshape beside their peers and a plain copy. See docs/performance.md."""

import benchmarks.openmp  # noqa: F401

"""Single layers of real models beside lax and PyTorch. See docs/performance.md."""

import benchmarks.openmp  # noqa: F401

"""Sets up the peers' threads for timing in short turns. Import it before they are loaded."""

import os

# Idle OpenMP threads spin for tens of milliseconds by default, which would slow the next rival.
# This still keeps them awake between one rival's own calls.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# XLA starts a thread for each CPU that it may use, and the peers get as many.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))

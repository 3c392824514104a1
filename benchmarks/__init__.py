"""Benchmarks. Run one from the checkout's root, as in `python -m benchmarks.speed.generation --help`.

docs/internals/benchmarks.md has their results.

| Module | Job |
|---|---|
| `learning/` | measures what runs learn |
| `speed/` | measures throughput, beside TRL and transformers |
| `memory/` | measures peak memory, beside the estimate |
| `verification/` | measures which cheats are caught, and whether honest workers pass |
| `network/` | measures broadcast, all-reduce, faults, churn and scale |
| `io/` | measures data files, rewards, the dashboard and growth on disk |
| `gpu/` | checks and measures all that needs a real GPU, for `make test-gpu` |
| `common` | parses arguments, loads models and prints tables for the others |
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
sys.path.insert(0, str(ROOT / "tests"))  # For the tests' kit.

"""Benchmarks of peak memory, on models with real shapes and random weights.

| Module | Job |
|---|---|
| `peaks` | measures a real trainer's and worker's peaks, beside `rollswarm estimate` |
| `length` | measures how memory grows with the length of prompts and of completions |
| `cards` | estimates what fits on common GPUs, and checks that on an imitated card |
"""

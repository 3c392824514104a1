"""Fitting a run to a machine's memory, from the model's config alone.

Start with `machine`. It tries `MemoryPlan`s from the fastest to the thriftiest, until one fits.

| Module | Job |
|---|---|
| `footprint` | the bytes that a trainer or a worker takes under a plan |
| `machine` | this machine's memory, and the choice of a plan |
| `sharing` | divides that memory between a trainer and its local workers |
| `refusal` | refuses a run that does not fit, and says what would |
"""

"""Sources of tasks: each is an endless, repeatable stream for training, with a held-out split for evaluation.

Start at `loading.open_source`. A list of rows becomes a `FiniteSource`, and a `TaskGenerator` becomes a
`GeneratedSource`.

| Module | Job |
|---|---|
| `loading` | opens the sources that [tasks] names, and joins them in a `Mix` |
| `finite` | a source from a list of rows, shuffled for each pass |
| `row_store` | checks rows once, and keeps them on disk |
| `held_out` | chooses the held-out tasks of a list of rows |
| `benchmark` | a source that is only evaluated on, with every row |
| `generated` | a source from a generator, and its held-out tasks |
| `games` | chooses the held-out games of an environment |
| `arithmetic` | the generator "builtin:arithmetic" |
| `gym` | the generators of reasoning-gym, "gym:NAME" |
| `openenv` | the seeds of "openenv:URL" |
| `verifiers` | the rows of a task set of verifiers, "verifiers:ID" |
| `seeded` | a generator from the owner's function or environment, which takes a seed |
| `generator_process` | runs that function or environment in a child process |
"""

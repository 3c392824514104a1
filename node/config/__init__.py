"""The run file (run.toml), and the Python code that it names.

That code is "the owner's code": the rewards, tasks, tools and losses that the run's owner wrote. It is loaded
here, and hashed so that every trainer can be held to the same version. Start reading at `settings`.

| Module | Job |
|---|---|
| `settings` | defines the run file's sections, and reads and validates the file |
| `errors` | explains a mistake in a run file, including names brought from peft or verl |
| `pasted` | finds the fields of TRL's `GRPOConfig` that were pasted into a run file |
| `trl_fields` | what each of those means here, and which of its values a run honours |
| `run_config` | `RunConfig`, the Python form of a run file, which takes functions and data directly |
| `benchmark` | turns a run file's settings into those for scoring a whole benchmark |
| `paths` | resolves paths as users write them, and opens text files as users save them |
| `user_code` | finds the code that a setting names, and computes its digest |
| `import_ref` | loads a function from the exact text that was hashed, in any process |
| `helper_modules` | finds the owner's modules that this code imports, and pins them to their hashed text |
| `dependencies` | finds the functions and constants that a function passed from Python depends on |
"""

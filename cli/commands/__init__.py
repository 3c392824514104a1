"""The typer function of each command. Each parses its flags, calls `node.commands`, and prints the result.

Their docstrings and their options' help are both the text of `--help` and the source of
docs/reference/cli.md, so they are written for users. Each function imports what it needs when it runs, so
that `--help` does not wait for torch.

| Module | Commands |
|---|---|
| `prepare` | `init`, `check`, `eval` |
| `nodes` | `demo`, `train`, `join`, `doctor`, `id` |
| `inspect` | `status`, `audit`, `calibrate`, `export` |
| `dashboard` | `dashboard` |
| `serve` | `serve` |
| `orders` | `pause`, `resume`, `rollback`, `amend`, `admit`, `revoke`, `ban`, `unban`, `recover` |
"""

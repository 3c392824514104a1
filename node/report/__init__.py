"""What a run and a node look like from outside. The terminal, the dashboard and the API all read these.

Start with `status`, which is a run as its ledger shows it, and `activity`, which is what this node is doing.

| Module | Job |
|---|---|
| `status` | a run's steps and peers, from its ledger |
| `sources` | each task source's current share and difficulty |
| `totals` | a run's headline metrics |
| `compute_use` | where a step's time goes, and whether another worker or trainer would shorten it |
| `worker_speeds` | how fast a trainer's workers are, for `rollswarm status` |
| `peer_names` | the last known name of each peer, for dashboards |
| `metrics` | computes a step's metrics, and writes metrics.jsonl |
| `activity` | what this node is doing, and its messages for the user |
| `about` | quotes a run's name and description for the terminal |
| `notices` | what is blocking a trainer, for `rollswarm status` |
| `live` | what trainers and learners report about themselves and their workers |
| `estimate_result` | the result of `rollswarm estimate` |
| `check_result` | the result of `rollswarm check` |
| `eval_result` | the result of `rollswarm eval` |
| `intervals` | the confidence intervals of its scores and paired changes |
| `format` | formats steps, durations and tables as text |
| `table_file` | writes rows as JSONL or Parquet |
| `detokenize` | turns token ids into text, without transformers |
"""

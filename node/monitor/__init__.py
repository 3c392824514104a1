"""Monitoring a run: the data behind the dashboard, its alerts, and exports of metrics.

Start with `view`, which builds the panels that `schema` defines. A panel is one reply of the dashboard's JSON
API. Counts come from the ledger, and live state from polling trainers or learners. Nothing here affects
training. The user's guide is docs/guides/monitoring.md.

| Module | Job |
|---|---|
| `view` | builds and caches a run's panels, and passes on the owner's orders |
| `schema` | the panels, as pydantic models |
| `watchers` | keeps a view up to date: inside a node, from a node's folder, or by invite |
| `pollers` | polls trainers for their reports, and learners for their statuses |
| `moment` | the input of most panels: a run at one moment, and how fast it is going |
| `overview` | the panel of health, alerts and totals |
| `health` | a joint run's state in one word and one sentence |
| `alerts` | the alert rules of a joint run |
| `stalls` | those for a next step that does not come, with its cause |
| `stops` | those for nodes that are down, with why they stopped |
| `learner_alerts` | the health and alert rules of a learner in a share run |
| `series` | the panel of metrics over time |
| `peers` | the panel of peers, with each one's condition |
| `names` | peers' names, which they keep after they have left |
| `trainers` | the panel of trainers, quorum and step time |
| `learners` | the panel of a share run's learners, and the groups that they exchange |
| `archive` | finds stored groups and ban evidence, on disk or from peers |
| `group_search` | which groups a search matches, and their order |
| `transcripts` | turns those into text, with the proof's measurements for each token |
| `eval_history` | one held-out task, as successive versions answered it |
| `exporters` | copies metrics to TensorBoard and Weights & Biases |
"""

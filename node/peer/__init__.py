"""What every role needs to take part in a run: a connection to its swarm, its ledger, and its weights.

Start with `node`, which bundles the parts that a role works with, or with `opening` for how a command starts.

| Module | Job |
|---|---|
| `node` | one process as a peer of one run |
| `opening` | locks a node's folder, goes online and attaches to the run |
| `options` | the settings that a node's own user chooses |
| `addresses` | parses the addresses of `--listen` and `--announce` |
| `listening` | picks the node's ports and opens its transport |
| `connection` | the link to a run's swarm, and the invite that leads through this node |
| `connection_monitor` | reports the connection's state, and renews it after a sleep or an outage |
| `connection_text` | the words in which screens describe that state |
| `ledger_sync` | appends commits from peers, tells subscribers, and serves the ledger |
| `follower` | long-polls peers for new commits, until the run's end |
| `step_log` | shows new steps on the screen, and writes them to metrics.jsonl |
| `blob_fetcher` | downloads blobs from peers, and serves ours |
| `version_fetcher` | downloads the snapshots and patches that a policy version needs |
| `missing_shards` | decides when to stop waiting for shards that no peer has |
| `weights` | moves a worker's policy from version to version, within its disk limit |
| `resources` | states what a run will cost a volunteer, and enforces the volunteer's limits |
| `observer` | reads a run without taking part in it |
"""

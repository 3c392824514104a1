"""What a run is: its manifest, its ledger of commits, and the folder in which a node keeps them.

Start with `manifest`, which defines a run, then `state` for the consensus rules and `ledger` for the storage.

| Module | Job |
|---|---|
| `manifest` | the signed document that creates a run: its owner, model and first recipe |
| `invite` | the word that lets a peer find a run |
| `state` | the consensus rules, and the state that the commits add up to |
| `ledger` | stores the commits in SQLite |
| `credit` | keeps each peer's total contributions in the ledger's file |
| `rollup` | keeps sums of metrics over spans of steps in the ledger's file |
| `ledger_mark` | detects a ledger file that was lost or restored from a copy |
| `paxos_log` | stores a trainer's Paxos promises |
| `folder` | a node's folder, and each run's files in it |
| `stop_record` | why the folder's node last stopped |
| `protocol` | the RPCs for manifests, commits, snapshots and orders |
| `forks` | finds where a peer's ledger diverges from ours |
| `snapshots` | records the versions that are kept whole |
| `routes` | finds the cheapest way to reach a version from snapshots and patches |
| `evals` | stores evaluations, and finds the best version |
| `extra_columns` | stores what rewards give to `log_extra`, for this node's user only |
| `episode_errors` | stores why episodes failed, for this node's user only |
| `releases` | detects settings that need a later release |
| `resources` | estimates the memory, disk and traffic that a run needs |
"""

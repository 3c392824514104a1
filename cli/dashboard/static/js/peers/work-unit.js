// What the ledger's counts of a peer's work are counts of.

/** Returns "group", or "lease" for a run with episodes, where a group takes a lease for each turn. */
export const workUnit = (run) => (run.has_episodes ? "lease" : "group");

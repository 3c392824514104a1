"""Each peer's contributions, summed over a chain, so that a status reads no old commit."""

import sqlite3
from collections import Counter

from ..records import Commit, Contribution

SCHEMA = """
CREATE TABLE IF NOT EXISTS credit (
    chain BLOB, peer TEXT, outcome TEXT, groups INTEGER, PRIMARY KEY (chain, peer, outcome)
);
"""

Totals = Counter[tuple[str, str]]
"""Groups by peer and outcome. The outcome is a refusal's reason, or empty for accepted groups."""

_ACCEPTED = ""


def of(commit: Commit) -> Totals:
    totals = Totals()
    for each in commit.contributions:
        outcomes = {**each.rejected, _ACCEPTED: each.accepted}
        totals.update({(each.peer, outcome): groups for outcome, groups in outcomes.items()})
    return totals


def add(db: sqlite3.Connection, commit: Commit, sign: int) -> None:
    """Within the transaction that appends the commit or, with a `sign` of -1, abandons it."""
    db.executemany(
        "INSERT INTO credit VALUES (?, ?, ?, ?) "
        "ON CONFLICT (chain, peer, outcome) DO UPDATE SET groups = groups + excluded.groups",
        [(commit.chain, peer, why, sign * groups) for (peer, why), groups in of(commit).items()],
    )


def stored(db: sqlite3.Connection, chain: bytes) -> Totals:
    query = "SELECT peer, outcome, groups FROM credit WHERE chain = ? ORDER BY peer, outcome"
    return Totals({(peer, why): groups for peer, why, groups in db.execute(query, (chain,))})


def by_peer(totals: Totals) -> list[Contribution]:
    outcomes: dict[str, dict[str, int]] = {}
    for (peer, outcome), groups in totals.items():
        if groups:
            outcomes.setdefault(peer, {})[outcome] = groups
    return [
        Contribution.model_construct(peer=peer, accepted=counts.pop(_ACCEPTED, 0), rejected=counts)
        for peer, counts in outcomes.items()
    ]

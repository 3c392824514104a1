"""The ledger: a chain of commits in SQLite. Each commit must pass the consensus rules to be appended."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...swarm.errors import BadMessage
from ...swarm.wire import MIB, Signed
from ..errors import NodeError, TransientError
from ..recipe import Recipe
from ..records import Ban, Commit, CommitKind, Contribution, Order, OrderKind
from . import credit, rollup
from .ledger_mark import LedgerMark
from .state import Certificate, RunState, verify_rollback_target

FORMAT = 1
PAGE_COMMITS = 512
PAGE_BYTES = MIB

_UNBOUNDED = 1 << 62
"""Above any height or step, and within SQLite's integers."""
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS commits (
    chain BLOB, height INTEGER, epoch INTEGER, kind TEXT, step INTEGER, certificate BLOB,
    PRIMARY KEY (chain, height)
);
-- The commits that a recovery has left behind.
CREATE TABLE IF NOT EXISTS abandoned AS SELECT * FROM commits WHERE 0;
CREATE INDEX IF NOT EXISTS commits_by_step ON commits (chain, step, height);
CREATE INDEX IF NOT EXISTS commits_by_kind ON commits (chain, kind, height);
{credit.SCHEMA}
{rollup.SCHEMA}
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Ledger:
    """One chain of commits in a ledger file. Any thread may read it, and so may other processes."""

    def __init__(self, path: Path, opening: RunState) -> None:
        self.path = path
        self.rewinds = 0
        """How many times commits have been abandoned since the ledger was opened."""
        self.rollup = rollup.Rollup(opening.chain, self._execute)
        self.mark = LedgerMark(path)
        self._initial_state = opening
        self._is_writing = False
        self._state: RunState | None = None
        self._data_version: int | None = None
        self._lock = threading.RLock()
        with self._connection():
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            # A commit that peers have seen must outlive a power cut.
            self._db.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
            if found > FORMAT:
                raise NodeError(f"{path} has format {found}, and we read up to {FORMAT}. Upgrade rollswarm.")
            if found == 0:
                self._db.executescript(_SCHEMA)

    @property
    def state(self) -> RunState:
        """The state after the last commit, read from the file when it is first asked for."""
        # On Python 3.11, `cached_property` would hold a lock of its own while it waits for ours.
        if self._state is None:
            with self._lock:
                if self._state is None:
                    self._state = self.state_before(_UNBOUNDED)
        return self._state

    @property
    def is_behind(self) -> bool:
        """Whether this file lacks steps that it is known to have held."""
        return (self.state.epoch, self.state.step) < self.mark.reached

    def confirm(self) -> None:
        """Accept this file as the whole history from here on, even if it is a copy or is behind."""
        with self._connection():
            self.mark.reset((self.state.epoch, self.state.step))

    def refresh(self) -> bool:
        """Bring `state` up to date with another process's writes. Returns whether there may have been any."""
        with self._connection(), self._db:
            previous_version = self._data_version
            self._data_version = self._db.execute("PRAGMA data_version").fetchone()[0]
            if self._data_version == previous_version:
                return False
            self._db.execute("BEGIN")  # The reads below must see one consistent state of the file.
            state = self.state
            if self.id_at(state.height) != state.head:  # Our head was abandoned, so start from the beginning.
                state = self._initial_state
            self._state = self._advance(state, _UNBOUNDED)
            return True

    def disable_durability(self) -> None:
        """Stop waiting for the disk on each commit.

        This is for scratch copies, since a crash may damage the file.
        """
        with self._connection():
            self._db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    def close(self) -> None:
        """Close the database."""
        with self._connection():
            self._db.close()

    def append(self, certificate: Certificate) -> Commit:
        """Check the next commit and make it durable. Raises BadMessage if it may not come next.

        A commit that opens a higher epoch may follow any of ours, and abandons those after its parent.
        """
        unchecked = Commit.decode(certificate.body)
        before = self.state
        is_rewind = unchecked.epoch > before.epoch and unchecked.height <= before.height
        if is_rewind:
            before = self.state_before(unchecked.height)
        commit = verify_rollback_target(before.verify_certificate(certificate), self.commit_of)
        with self._transaction():
            if is_rewind:
                self._abandon(before)
            row = (
                commit.chain,
                commit.height,
                commit.epoch,
                commit.kind.value,
                commit.step,
                certificate.encode(),
            )
            self._db.execute("INSERT INTO commits VALUES (?, ?, ?, ?, ?, ?)", row)
            credit.add(self._db, commit, 1)
            if commit.late_score is not None:
                self.rollup.update(commit.late_score.step)
            if commit.step > before.step:
                self.rollup.add(commit.step)
        self._state = before.after(commit, certificate.id)
        if is_rewind:
            self.rewinds += 1
        self._end_write()
        return commit

    def extend(self, certificates: Iterable[Certificate]) -> list[Commit]:
        """Append the certificates that we lack, in one transaction, and return their commits."""
        new = [certificate for certificate in certificates if not self.holds(certificate)]
        if len(new) <= 1:
            return [self.append(certificate) for certificate in new]
        with self._transaction():
            commits = [self.append(certificate) for certificate in new]
        self._end_write()
        return commits

    def recovery(self) -> Signed | None:
        """Return the owner's order that opened the current epoch, or None in epoch 0."""
        start = self.end_of_epoch(self.state.epoch - 1)
        return next(self.commits(start)).orders[0] if self.state.epoch else None

    def yield_to_recovery(self, recovery: Signed) -> bool:
        """Abandon our epoch's commits if `recovery` opens a higher one, and return whether we did.

        The later recovery may have been made without knowledge of ours. Epoch 0 is never abandoned this way.
        """
        if not (self.is_superseded_by(recovery) and self.state.epoch > 0):
            return False
        self.abandon_from(self.end_of_epoch(self.state.epoch - 1))
        return True

    def is_superseded_by(self, recovery: Signed) -> bool:
        """Return whether `recovery` is the owner's order to open a higher epoch than ours."""
        order = recovery.open(Order)
        state = self.state
        is_genuine = (recovery.signer, order.run, order.kind) == (state.owner, state.chain, OrderKind.RECOVER)
        return is_genuine and order.epoch > state.epoch

    def abandon_from(self, height: int) -> None:
        """Move the commit at `height`, and all after it, out of the chain."""
        before = self.state_before(height)
        with self._transaction():
            self._abandon(before)
        self._state = before
        self.rewinds += 1
        self.mark.reached = (before.epoch, before.step)
        self._end_write()

    def holds(self, certificate: Certificate) -> bool:
        """Return whether this commit is in the chain."""
        return self.id_at(Commit.decode(certificate.body).height) == certificate.id

    def id_at(self, height: int) -> bytes | None:
        """Return the id of the commit at `height`, or None if we have none."""
        return next((certificate.id for certificate in self._select("height = ?", height)), None)

    def end_of_epoch(self, epoch: int) -> int:
        """Return the height of our first commit in an epoch after `epoch`, or a huge number if there is none.

        From that height on, a peer that is still in `epoch` may have a different history.
        """
        later = self._select("kind = ? AND epoch > ? ORDER BY height LIMIT 1", CommitKind.ORDER.value, epoch)
        return Commit.decode(later[0].body).height if later else _UNBOUNDED

    def abandoned_steps(self) -> list[int]:
        """List the training steps that this node had committed and then abandoned."""
        query = "SELECT DISTINCT step FROM abandoned WHERE chain = ? AND kind = ? ORDER BY step"
        with self._connection():
            return [
                step
                for (step,) in self._db.execute(query, (self._initial_state.chain, CommitKind.TRAIN.value))
            ]

    def page(self, start: int, most: int = PAGE_COMMITS) -> list[Certificate]:
        """Return a page of certificates from height `start` on.

        A page has at most `most` certificates, and exceeds `PAGE_BYTES` only if its first alone does.
        """
        page: list[Certificate] = []
        size = 0
        query = "SELECT certificate FROM commits WHERE chain = ? AND height >= ? ORDER BY height LIMIT ?"
        with self._connection():
            for (data,) in self._db.execute(
                query, (self._initial_state.chain, start, min(most, PAGE_COMMITS))
            ):
                size += len(data)
                if page and size > PAGE_BYTES:
                    break
                page.append(Certificate.decode(data))
        return page

    def commits(self, start: int = 0) -> Iterator[Commit]:
        """Iterate over the commits from height `start` on."""
        while page := self.page(start):
            yield from (Commit.decode(certificate.body) for certificate in page)
            start += len(page)

    def recent(self, count: int, kind: CommitKind | None = None, up_to: int | None = None) -> list[Commit]:
        """Return the last `count` commits, of any kind or of one, oldest first. `up_to` is a last height."""
        condition, values = ("kind = ?", [kind.value]) if kind else ("1", [])
        if up_to is not None:
            condition, values = f"{condition} AND height <= ?", [*values, up_to]
        found = self._select(f"{condition} ORDER BY height DESC LIMIT ?", *values, max(count, 0))
        return [Commit.decode(certificate.body) for certificate in reversed(found)]

    def last_ban_of(self, peer: str) -> tuple[Commit, Ban] | None:
        """Find the latest ban of `peer` by a trainer, with its commit, even if it has been lifted since."""
        condition = "kind = ? AND instr(certificate, ?) ORDER BY height DESC"
        for certificate in self._select(condition, CommitKind.ORDER.value, peer.encode(errors="replace")):
            commit = Commit.decode(certificate.body)
            for ban in commit.bans:
                if ban.peer == peer:
                    return commit, ban
        return None

    def commit_of(self, step: int) -> Commit:
        """Return the commit that made version `step`. Raises NodeError if there is none."""
        found = self._select("step = ? ORDER BY height LIMIT 1", step) if abs(step) < _UNBOUNDED else []
        if not found:
            raise NodeError(f"The run has no step {step}; its last is {max(self.state.step, 0)}.")
        return Commit.decode(found[0].body)

    def recipe_at(self, height: int) -> Recipe:
        """Return the recipe under which the commit at `height` was made."""
        return self._after_orders(self._initial_state, height).recipe

    def credit(self) -> list[Contribution]:
        """Return each worker's contributions, summed over the chain."""
        with self._connection():
            totals = credit.read_totals(self._db, self._initial_state.chain)
        return credit.by_peer(totals)

    def verify_history(self) -> tuple[list[tuple[RunState, Commit]], tuple[int, str] | None]:
        """Verify the whole file again from its first commit, trusting none of it.

        Returns each valid commit with the state before it, and the step and description of the first fault,
        if any. The states lack their lists of admitted and banned workers, which may be long.
        """
        with self._connection(), self._db:
            self._db.execute("BEGIN")  # Both reads must be consistent, though a node may be writing.
            query = "SELECT height, epoch, kind, step, certificate FROM commits WHERE chain = ? ORDER BY 1"
            rows = self._db.execute(query, (self._initial_state.chain,)).fetchall()
            stored = credit.read_totals(self._db, self._initial_state.chain)
        chain: list[tuple[RunState, Commit]] = []
        state = self._initial_state
        summed = credit.CreditTotals()
        for height, epoch, kind, step, data in rows:
            try:
                certificate = Certificate.decode(data if isinstance(data, bytes) else b"")
                commit = verify_rollback_target(state.verify_certificate(certificate), self.commit_of)
                if (height, epoch, kind, step) != (commit.height, commit.epoch, commit.kind, commit.step):
                    raise BadMessage(f"commit {commit.height} is filed in the wrong place")
            except BadMessage as error:
                claims_new_step = kind in (CommitKind.TRAIN, CommitKind.ROLLBACK) or step != state.step
                faulty_step = state.step + 1 if claims_new_step else state.step
                return chain, (max(faulty_step, 0), f"the ledger: {error}")
            chain.append((replace(state, banned={}, admitted=frozenset()), commit))
            state = state.after(commit, certificate.id)
            summed.update(credit.count_commit(commit))
        if stored != summed:
            return chain, (max(state.step, 0), "the ledger's totals of credit are not the sum of its commits")
        return chain, None

    def _abandon(self, kept: RunState) -> None:
        """Move the commits after the state `kept` to the table `abandoned`, inside a transaction."""
        beyond = "FROM commits WHERE chain = ? AND height > ?"
        values = (kept.chain, kept.height)
        for (data,) in self._db.execute(f"SELECT certificate {beyond}", values).fetchall():
            credit.add(self._db, Commit.decode(Certificate.decode(data).body), -1)
        self._db.execute(f"INSERT INTO abandoned SELECT * {beyond}", values)
        self._db.execute(f"DELETE {beyond}", values)
        self.rollup.forget_after(kept.step)
        if kept.awaited_score is not None:  # An abandoned commit may have brought that score.
            self.rollup.update(kept.awaited_score)

    def state_before(self, height: int) -> RunState:
        """Return the state that the commit at `height` follows."""
        return self._advance(self._initial_state, height)

    def _advance(self, state: RunState, height: int) -> RunState:
        """Bring `state` forward to just before `height`.

        Each TRAIN commit overwrites all that the one before it set, so only the last commit and those that
        `_after_orders` covers are read.
        """
        found = self._select("height > ? AND height < ? ORDER BY height DESC LIMIT 1", state.height, height)
        if not found:
            return state
        last = found[0]
        commit = Commit.decode(last.body)
        return self._after_orders(state, commit.height).after(commit, last.id)

    def _after_orders(self, state: RunState, height: int) -> RunState:
        """Apply the ORDER, ROLLBACK and END commits below `height`. The result's head and step may be old."""
        kinds = (CommitKind.ORDER.value, CommitKind.ROLLBACK.value, CommitKind.END.value)
        # The plus keeps SQLite from walking the whole chain in order to spare itself a sort.
        condition = "kind IN (?, ?, ?) AND height > ? AND height < ? ORDER BY +height"
        for certificate in self._select(condition, *kinds, state.height, height):
            state = state.after(Commit.decode(certificate.body), certificate.id)
        return state

    def _select(self, condition: str, *values: Any) -> list[Certificate]:
        query = f"SELECT certificate FROM commits WHERE chain = ? AND {condition}"
        return [
            Certificate.decode(data) for (data,) in self._execute(query, self._initial_state.chain, *values)
        ]

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        with self._connection():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Make one transaction of the block, or join the one that is open. Call `_end_write` after it."""
        with self._connection():
            if self._is_writing:
                yield
                return
            state_before = self.state
            rewinds_before = self.rewinds
            self._is_writing = True
            self.mark.begin_write()
            try:
                with self._db:
                    yield
            except BaseException:
                self._state = state_before
                self.rewinds = rewinds_before
                raise
            finally:
                self._is_writing = False

    def _end_write(self) -> None:
        """Update the mark file, unless an enclosing transaction is still open."""
        if not self._is_writing:
            self.mark.end_write((self.state.epoch, self.state.step))

    @contextmanager
    def _connection(self) -> Iterator[None]:
        """Hold the lock on the connection, and turn SQLite's errors into ours."""
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            cause = f"The ledger {self.path} cannot be used: {error}."
            if isinstance(error, sqlite3.OperationalError):  # The disk is full, or the file is locked.
                raise TransientError(cause) from None
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are not about damage.
                cause += " Move it away and start this folder's node, which gets the commits from its peers."
            raise NodeError(cause) from None

import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kit.runs import NOTHING, OWNER, TRAINER, commit, manifest, recipe
from rollswarm.node import NodeError
from rollswarm.node.config.settings import ModelSettings
from rollswarm.node.owner.orders import prepare_amendment, sign_peer_order
from rollswarm.node.recipe import Access
from rollswarm.node.records import CommitKind, Contribution, Order, OrderKind
from rollswarm.node.report.status import PeerStatus, Status
from rollswarm.node.run import ledger
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.manifest import Manifest, open_manifest
from rollswarm.node.run.state import Certificate, is_quorum
from rollswarm.swarm.errors import BadMessage
from rollswarm.swarm.identity import Identity

STRANGER = Identity(b"s" * 32)


@pytest.fixture
def run(tmp_path):
    with Folder(tmp_path).add_run(manifest()) as run:
        commit(run)
        yield run


def order(run, signer=OWNER, **changes):
    fields = {
        "run": run.id,
        "sequence": run.state.orders + 1,
        "kind": OrderKind.AMEND,
        "recipe": recipe(steps=7),
    }
    return Order(**fields | changes).sign(signer)


def test_a_reopened_ledger_has_the_same_state_credit_and_past_recipes(run, tmp_path):
    credit = [Contribution(peer=STRANGER.id, accepted=3, rejected={"stale": 1})]
    commit(run, policy_hash=b"1" * 32, contributions=credit)
    commit(run, CommitKind.END)
    commit(run, CommitKind.ORDER, orders=[order(run)])
    second = commit(run, policy_hash=b"2" * 32, contributions=credit)
    with Folder(tmp_path).find_run(run.id) as again:
        assert again.state == run.state
        assert (again.state.step, again.state.ended, again.state.recipe.training.steps) == (2, False, 7)
        assert again.ledger.commit_of(2) == second
        assert [again.ledger.recipe_at(height).training.steps for height in (1, 4)] == [100, 7]
        assert Status.of(again).peers == [
            PeerStatus(TRAINER.id, "trainer", 0, {}, admitted=True, voter=True),
            PeerStatus(STRANGER.id, "worker", 6, {"stale": 2}),
        ]


class ContendedLock:
    """A reentrant lock whose first holder goes on only once another thread waits for it."""

    def __init__(self):
        self._lock = threading.RLock()
        self.taken, self._wanted = threading.Event(), threading.Event()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self._wanted.set()
            assert self._lock.acquire(timeout=30), "the threads are deadlocked"
        self.taken.set()
        assert self._wanted.wait(30)

    def __exit__(self, *_):
        self._lock.release()


def test_the_state_can_first_be_read_while_another_thread_refreshes(run, tmp_path):
    with Folder(tmp_path).find_run(run.id) as reader, ThreadPoolExecutor(1) as thread:
        reader.ledger._lock = lock = ContendedLock()
        refreshing = thread.submit(reader.ledger.refresh)
        assert lock.taken.wait(30)
        assert reader.state == run.state
        assert refreshing.result()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"parent": bytes(32)}, "does not follow"),
        ({"height": 5}, "does not follow"),
        ({"chain": bytes(32)}, "does not follow"),
        ({"epoch": 1}, "the owner's recovery"),
        ({"step": 2}, "names step 2 after step 0"),
        ({"patch": None}, "must have a patch"),
        ({"kind": CommitKind.END, "step": 0, "patch": None, "policy_hash": b"x" * 32}, "without a patch"),
        ({"voters": (STRANGER.id,)}, "change the voters"),
    ],
)
def test_a_commit_that_breaks_the_chain_is_refused(run, changes, cause):
    proposal = run.state.build_commit(CommitKind.TRAIN, step=1, patch=NOTHING).model_copy(update=changes)
    with pytest.raises(BadMessage, match=cause):
        run.ledger.append(Certificate.of(proposal, TRAINER))
    assert len(list(run.ledger.commits())) == 1


def test_only_the_voters_can_commit(run):
    proposal = run.state.build_commit(CommitKind.END)
    edited = Certificate.of(proposal, TRAINER).model_copy(
        update={"body": run.state.build_commit(CommitKind.END, step=7).encode()}
    )
    for certificate in (Certificate.of(proposal), Certificate.of(proposal, STRANGER, OWNER), edited):
        with pytest.raises(BadMessage, match="signature"):
            run.ledger.append(certificate)


def test_an_order_is_the_owners_for_this_run_and_acts_once(run):
    used = order(run)
    commit(run, CommitKind.ORDER, orders=[used])
    for bad in (
        used,
        order(run, TRAINER),
        order(run, sequence=3),
        order(run, sequence=0),
    ):
        with pytest.raises(BadMessage, match="not the owner's order 2"):
            commit(run, CommitKind.ORDER, orders=[bad])
    elsewhere = Order(run=bytes(32), sequence=2, kind=OrderKind.AMEND, recipe=recipe()).sign(OWNER)
    with pytest.raises(BadMessage, match="for this run"):
        commit(run, CommitKind.ORDER, orders=[elsewhere])


@pytest.mark.parametrize("count", range(1, 7))
def test_any_two_quorums_share_a_voter(count):
    voters = "abcdef"[:count]
    subsets = (set(subset) for size in range(count + 1) for subset in itertools.combinations(voters, size))
    quorums = [subset for subset in subsets if is_quorum(subset, voters)]
    assert len(quorums) == 2 ** (count - 1)
    assert all(one & other for one in quorums for other in quorums)


def test_a_long_ledger_comes_in_pages(run, monkeypatch):
    for _ in range(6):
        commit(run)
    monkeypatch.setattr(ledger, "PAGE_COMMITS", 3)
    assert [len(run.ledger.page(start)) for start in (0, 6, 7)] == [3, 1, 0]
    assert [commit.step for commit in run.ledger.commits()] == list(range(7))


def test_a_manifest_is_the_invited_one_and_signed_by_its_owner():
    signed = manifest()
    with pytest.raises(BadMessage, match="another run"):
        open_manifest(signed, bytes(32))
    with pytest.raises(BadMessage, match="owner"):
        open_manifest(signed.open(Manifest).sign(STRANGER), signed.id)


def test_a_ledger_from_a_later_release_or_a_damaged_one_is_named(run, tmp_path):
    with closing(sqlite3.connect(run.path / "ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(NodeError, match=r"format 2.*Upgrade"):
        Folder(tmp_path).find_run(run.id)
    (run.path / "ledger.sqlite").write_bytes(b"rubbish" * 100)
    with pytest.raises(NodeError, match=r"ledger\.sqlite cannot be used"):
        Folder(tmp_path).find_run(run.id)


def test_an_edit_is_a_difference_or_is_refused_by_name(run, tmp_path):
    key = tmp_path / "owner.key"
    model = ModelSettings(name="m")
    assert prepare_amendment(run, model, None, recipe(), key) is None
    with pytest.raises(NodeError, match=r"training\.steps.*owner's key"):
        prepare_amendment(run, model, None, recipe(steps=7), key)
    key.write_bytes(OWNER.to_bytes())
    assert prepare_amendment(run, model, None, recipe(steps=7), key).differences == [
        "training.steps: 100 → 7"
    ]
    for name, edited, setting in [("other", recipe(), "model.name"), ("m", recipe(seed=1), "training.seed")]:
        with pytest.raises(NodeError, match=f"^{setting}: .* cannot change"):
            prepare_amendment(run, ModelSettings(name=name), None, edited, key)


def test_orders_about_peers_decide_who_may_work_and_leave_an_ended_run_ended(run, tmp_path):
    def give(kind):
        role = "worker" if kind is OrderKind.ADMIT else None
        commit(run, CommitKind.ORDER, orders=[sign_peer_order(run.state, kind, STRANGER.id, OWNER, role)])
        with Folder(tmp_path).find_run(run.id) as again:
            assert again.state == run.state
        return run.state.may_work(STRANGER.id)

    assert [give(OrderKind.BAN), give(OrderKind.UNBAN)] == [False, True]
    private = recipe().model_copy(update={"access": Access(private=True)})
    commit(run, CommitKind.ORDER, orders=[order(run, recipe=private)])
    commit(run, CommitKind.END)
    assert not run.state.may_work(STRANGER.id)
    kinds = (OrderKind.ADMIT, OrderKind.BAN, OrderKind.UNBAN, OrderKind.REVOKE)
    assert [give(kind) for kind in kinds] == [True, False, True, False]
    assert run.state.ended
    for kind, peer, cause in [
        (OrderKind.UNBAN, STRANGER.id, "is not banned"),
        (OrderKind.REVOKE, STRANGER.id, "has not been admitted"),
        (OrderKind.BAN, TRAINER.id, "is a trainer"),
    ]:
        with pytest.raises(NodeError, match=cause):
            sign_peer_order(run.state, kind, peer, OWNER)

"""Comparing ledgers with peers, waiting for shards, and folders that have lost files."""

import asyncio
import random
import shutil
import tarfile
from contextlib import ExitStack

import pytest

from kit import ROOT
from kit.models import job
from kit.nodes import eventually
from kit.reference_trainer import ReferenceTrainer
from kit.runs import OWNER, TRAINER, commit, manifest, write_run
from rollswarm.node import NodeError
from rollswarm.node.errors import TransientError
from rollswarm.node.learner.replicas import CreatorLedger
from rollswarm.node.owner.orders import sign_peer_order, sign_recovery
from rollswarm.node.peer import missing_shards
from rollswarm.node.peer.connection import Connection
from rollswarm.node.peer.node import Node
from rollswarm.node.peer.version_fetcher import VersionFetcher
from rollswarm.node.policy.compute import Compute
from rollswarm.node.policy.versions import Versions
from rollswarm.node.records import Commit, CommitKind, Lease, OrderKind, Slot
from rollswarm.node.report.activity import Activity
from rollswarm.node.rollouts.protocol import LEASE, LeaseReply
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.forks import Forked
from rollswarm.node.run.protocol import LEDGER, LedgerPage, Profile
from rollswarm.node.run.state import Certificate
from rollswarm.node.trainer.fork_check import ForkCheck
from rollswarm.node.worker.lease_client import LeaseClient
from rollswarm.node.worker.worker import EngineConfig, Worker
from rollswarm.swarm.broadcast import seeder
from rollswarm.swarm.broadcast.fetcher import Broadcast
from rollswarm.swarm.broadcast.store import SHARD_SIZE
from rollswarm.swarm.discovery.discovery import Discovery
from rollswarm.swarm.errors import BadMessage, Refused
from rollswarm.swarm.identity import Identity

WORKER, STRANGER = Identity(b"w" * 32), Identity(b"s" * 32)


@pytest.fixture
def ledger_of(tmp_path):
    """Makes a run with a step for each letter. Runs have the same commits as far as their letters agree."""
    with ExitStack() as stack:

        def make(name, letters):
            run = stack.enter_context(Folder(tmp_path / name).add_run(manifest()))
            for letter in letters:
                commit(run, metrics={letter: 1})
            return run

        yield make


@pytest.fixture
def member_of(peer):
    """Starts a member that is connected to `others`, and whose notes are kept in its `notes`."""

    async def start(run, identity, *others, serves=True):
        network = await peer(*(other.network for other in others), identity=identity)
        notes = []
        member = Node.attach(
            run, Connection(run.id, network, Discovery(network, run.id, ())), Activity(notes.append)
        )
        member.notes = notes
        for other in others:
            member.discovery.neighbours.add(other.id)
        if serves:
            await member.serve()
        return member

    return start


async def serve_as_the_first_release(member, forge=lambda certificate: certificate):
    """Its pages name no head, and are always whole."""
    run = member.run

    async def send(_peer, request):
        page = run.ledger.page(request.start) if request.epoch <= run.state.epoch else ()
        return LedgerPage(certificates=tuple(map(forge, page)), length=run.state.height + 1)

    await member.network.serve(LEDGER, send)


async def test_a_trainer_lends_only_once_it_holds_the_workers_commits_and_only_signatures_prove_a_fork(
    ledger_of, member_of
):
    worker = await member_of(ledger_of("worker", "aaaaa"), WORKER, serves=False)
    stranger = await member_of(ledger_of("stranger", "aabbbbb"), STRANGER, serves=False)
    run = ledger_of("trainer", "aaa")
    trainer = await member_of(run, TRAINER, worker, stranger)
    await serve_as_the_first_release(worker)

    await ForkCheck(trainer).require_one_history(WORKER.id)
    assert run.state == worker.run.state

    def signed_by_the_stranger(certificate):
        return Certificate.of(Commit.decode(certificate.body), STRANGER)

    await serve_as_the_first_release(stranger, signed_by_the_stranger)
    await (comparisons := ForkCheck(trainer)).require_one_history(STRANGER.id)
    assert comparisons.fork is None and run.state == worker.run.state

    await serve_as_the_first_release(stranger)
    for steps in (7, 5, 3):  # It is ahead, level and behind.
        stranger.run.ledger.abandon_from(steps)
        with pytest.raises(Refused, match="two histories"):
            await (comparisons := ForkCheck(trainer)).require_one_history(STRANGER.id)
        assert "two signed histories after step 1" in comparisons.fork

    # After a recovery the old fork stops nothing, even if its holder claims to be in the new epoch.
    run.ledger.append(
        Certificate.of(run.state.build_order_commit(sign_recovery(run.state, TRAINER.id, OWNER)), TRAINER)
    )

    with pytest.raises(Refused, match="not followed the owner's recovery"):
        await ForkCheck(trainer).require_one_history(STRANGER.id)

    async def claim_the_epoch(_peer, request):
        page = stranger.run.ledger.page(request.start)
        return LedgerPage(certificates=tuple(page), length=3, epoch=run.state.epoch)

    await stranger.network.serve(LEDGER, claim_the_epoch)
    await (comparisons := ForkCheck(trainer)).require_one_history(STRANGER.id)
    assert comparisons.fork is None


async def test_peers_that_only_claim_later_commits_do_not_hold_up_one_that_has_them(ledger_of, member_of):
    asked, released = set(), asyncio.Event()

    async def start_claimant(number):
        claimant = await member_of(ledger_of(str(number), ""), Identity(bytes([number]) * 32), serves=False)

        async def claim(_peer, request):
            if request.epoch == 0 and request.most > 1:
                asked.add(number)
                await released.wait()
            return LedgerPage(certificates=(), length=99)

        await claimant.network.serve(LEDGER, claim)
        return claimant

    claimants = [await start_claimant(number) for number in range(4)]
    worker = await member_of(ledger_of("worker", "aaaaaa"), WORKER)
    trainer = await member_of(run := ledger_of("trainer", "aa"), TRAINER, *claimants, worker)
    trainer.discovery.neighbours.discard(WORKER.id)
    comparing = asyncio.create_task((comparisons := ForkCheck(trainer)).run())
    await eventually(lambda: len(asked) == 4)
    trainer.discovery.neighbours.add(WORKER.id)
    await eventually(lambda: WORKER.id in comparisons.answered)
    assert run.state == worker.run.state and len(comparisons.pending) == 4
    comparing.cancel()
    released.set()


async def test_the_owners_recovery_is_no_proof_of_a_fork(ledger_of, member_of):
    other = ledger_of("other", "aa")
    other.ledger.append(
        Certificate.of(other.state.build_order_commit(sign_recovery(other.state, TRAINER.id, OWNER)), TRAINER)
    )
    stranger = await member_of(other, STRANGER, serves=False)
    await serve_as_the_first_release(stranger)  # So it claims the first epoch.
    trainer = await member_of(ledger_of("trainer", "aaaa"), TRAINER, stranger)
    await (comparisons := ForkCheck(trainer)).require_one_history(STRANGER.id)
    assert comparisons.fork is None


async def test_a_worker_takes_no_lease_that_names_other_weights_than_its_ledger(ledger_of, member_of):
    trainer = await member_of(ledger_of("trainer", "aa"), TRAINER)
    worker = await member_of(run := ledger_of("worker", "aa"), WORKER, trainer)
    named = [None, run.state.policy_hash, b"x" * 32]

    async def lend(_peer, _request):
        slot = Slot(step=2, index=0, task=0, nonce=bytes(32), version=1)
        lease = Lease(
            run=run.id, worker=WORKER.id, serial=0, slot=slot, job=job([5]), policy_hash=named.pop(0)
        )
        return LeaseReply(leases=(lease.sign(TRAINER),))

    await trainer.network.serve(LEASE, lend)
    trainers = LeaseClient(worker, WORKER, lambda job: True)
    for _ in range(2):
        assert await trainers.assignments(1, lambda: True)
    asking = asyncio.create_task(trainers.assignments(1, lambda: True))
    await eventually(lambda: asking.done() or "another history" in worker.activity.now.text)
    assert not asking.done() and "rollswarm recover" in worker.notes[-1].text
    asking.cancel()


async def test_a_worker_that_was_admitted_as_a_trainer_still_shuns_a_trainer_on_another_history(
    ledger_of, member_of
):
    theirs = ledger_of("trainer", "a")
    ours = ledger_of("worker", "a")
    for run, letter in [(theirs, "a"), (ours, "b")]:
        admission = sign_peer_order(run.state, OrderKind.ADMIT, WORKER.id, OWNER, "trainer")
        commit(run, CommitKind.ORDER, orders=[admission])
        commit(run, metrics={letter: 1})
    worker = await member_of(ours, WORKER, await member_of(theirs, TRAINER))
    with pytest.raises(Forked):
        await worker.ledger_sync.pull_page(TRAINER.id)
    assert worker.ledger_sync.diverged_trainers == {TRAINER.id}
    assert "rollswarm recover" in worker.notes[-1].text


async def test_a_worker_that_starts_afresh_no_longer_shows_the_version_that_it_held(
    ledger_of, member_of, background
):
    node = await member_of(ledger_of("worker", "aa"), WORKER)
    worker = Worker(node, WORKER, Compute("cpu", 1), EngineConfig())
    worker._policy = None
    node.publish_profile(Profile(version=1))
    background(worker._load_and_work(None, ()))
    await eventually(lambda: node.profile.version is None, 2)


async def test_learners_follow_a_founder_that_has_gone_on_from_a_backup(ledger_of, member_of):
    founder = await member_of(ledger_of("founder", "aabb"), TRAINER)
    learner = await member_of(kept := ledger_of("learner", "aaaaa"), WORKER, founder)
    await CreatorLedger(kept, learner.connection).follow()
    assert kept.state == founder.run.state


def test_a_page_is_stored_whole_or_not_at_all(ledger_of):
    source, run = ledger_of("source", "aaaa"), ledger_of("run", "a")
    before, page = run.state, source.ledger.page(0)
    with pytest.raises(BadMessage):
        run.ledger.extend([*page[:3], page[3].model_copy(update={"votes": ()})])
    assert run.state == before and len(run.ledger.page(0)) == 1
    assert len(run.ledger.extend(page)) == 3 and run.state == source.state


@pytest.mark.parametrize("is_tree_hashed", [False, True])
async def test_a_restored_trainer_goes_by_a_workers_snapshot_only_if_it_has_the_ledgers_hash(
    tmp_path, model_folder, member_of, monkeypatch, is_tree_hashed
):
    if is_tree_hashed:
        monkeypatch.setattr("rollswarm.node.policy.loading.MIN_TREE_HASHED_BYTES", 0)
    monkeypatch.setattr(missing_shards, "GIVE_UP_SECONDS", 0.0)
    monkeypatch.setattr("rollswarm.node.peer.version_fetcher.RETRY_SECONDS", 0.0)
    machine = ReferenceTrainer(write_run(tmp_path, model_folder), tmp_path / "worker")
    shutil.copytree(tmp_path / "worker", tmp_path / "trainer")
    machine.train(2)
    machine.versions.save_snapshot()
    theirs, honest = machine.run, machine.run.snapshots.newest
    theirs.shards.discard(theirs.ledger.commit_of(step).patch for step in (1, 2))
    false = theirs.shards.write([bytes(honest.snapshot.size)])
    worker = await member_of(theirs, WORKER)
    with Folder(tmp_path / "trainer").current_run() as run:
        trainer = await member_of(run, TRAINER, worker)
        monkeypatch.setattr(Discovery, "holders", {WORKER.id})
        await trainer.ledger_sync.pull_page(WORKER.id)

        theirs.snapshots.kept = (honest.model_copy(update={"snapshot": false}),)
        with pytest.raises(TransientError, match=r"No peer holds version 2.*rollswarm recover"):
            await VersionFetcher(trainer).fetch_version(0, 2)
        assert run.snapshots.newest is None and run.shards.missing(false)

        theirs.snapshots.kept = (honest,)
        assert await VersionFetcher(trainer).fetch_version(0, 2)
        assert Versions(machine.context.policy, run).checkout(2).hash() == run.state.policy_hash


@pytest.mark.parametrize("size", [100, 3 * SHARD_SIZE])
async def test_a_proposed_patch_comes_from_another_voter_while_its_proposer_is_frozen(
    ledger_of, member_of, monkeypatch, size
):
    runs = [ledger_of(name, "a") for name in ("proposer", "voter", "fetcher")]
    for run in runs:
        admission = sign_peer_order(run.state, OrderKind.ADMIT, STRANGER.id, OWNER, "trainer")
        commit(run, CommitKind.ORDER, orders=(admission,))
    proposer = await member_of(runs[0], TRAINER, serves=False)
    await proposer.network.serve_streams(seeder.PROTOCOL, lambda *_: asyncio.Event().wait())
    voter = await member_of(runs[1], STRANGER)
    patch = voter.run.shards.write([random.Random(0).randbytes(size)])
    member = await member_of(runs[2], WORKER, proposer, voter)
    given_up_on = []
    monkeypatch.setattr(Broadcast, "penalize", lambda _self, holder: given_up_on.append(holder))

    await member.blobs.fetch_once(patch, origins=[proposer.id])

    assert not member.run.shards.missing(patch)
    assert not given_up_on


async def test_a_worker_waits_for_a_trainer_that_is_away_and_not_for_what_its_trainer_lacks(
    ledger_of, member_of, monkeypatch
):
    monkeypatch.setattr(missing_shards, "GIVE_UP_SECONDS", 0.0)
    monkeypatch.setattr("rollswarm.node.peer.blob_fetcher.RETRY_SECONDS", 0.01)
    trainer = await member_of(ledger_of("trainer", "a"), TRAINER)
    worker = await member_of(ledger_of("worker", "a"), WORKER, trainer)
    lost, holders, tries = ledger_of("elsewhere", "").shards.write([b"lost"]), set(), []
    monkeypatch.setattr(Discovery, "holders", property(lambda self: tries.append(None) or holders))
    fetching = asyncio.create_task(worker.blobs.fetch(lost, "the tokenizer"))
    await eventually(lambda: len(tries) > 2 or fetching.done())
    assert not fetching.done()
    holders.add(TRAINER.id)
    with pytest.raises(TransientError, match=r"No peer holds the tokenizer.*The run's owner can"):
        await fetching


def test_a_ledger_knows_that_it_is_a_copy_or_behind_until_it_is_confirmed(ledger_of, tmp_path):
    run = ledger_of("home", "aa")

    def looks(name):
        with Folder(tmp_path / name).find_run(run.id) as opened:
            return opened.ledger.mark.is_copy, opened.ledger.is_behind

    shutil.copytree(tmp_path / "home", tmp_path / "copy")
    assert (looks("home"), looks("copy")) == ((False, False), (True, False))
    with Folder(tmp_path / "copy").find_run(run.id) as copy:
        commit(copy)
        assert looks("copy") == (True, False)
        copy.ledger.confirm()
        shutil.copy(run.ledger.path, tmp_path / "older")
        assert looks("copy") == (False, False)
    (tmp_path / "older").replace(copy.ledger.path)
    assert looks("copy") == (True, True)
    run.ledger.mark.begin_write()  # And then the node is killed.
    run.ledger.path.touch()
    assert looks("home") == (False, False)


@pytest.mark.parametrize("kind", ["whole", "learner", "worker"])
def test_a_folder_without_its_memory_is_still_its_nodes_and_a_lost_manifest_is_named(tmp_path, kind):
    with tarfile.open(ROOT / "tests/recorded/0.1.0.tar.xz") as archive:
        members = [member for member in archive if f"{kind}/node/" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    folder = Folder(tmp_path / kind / "node")
    before = folder.load_state()
    (folder.path / "node.json").write_text("")
    with pytest.raises(NodeError, match=r"node\.json is damaged.*Delete it"):
        folder.load_state()
    (folder.path / "node.json").unlink()
    rebuilt = folder.load_state()
    assert (rebuilt.run, rebuilt.chain, rebuilt.role) == (before.run, before.chain, before.role)
    with folder.current_run() as run:
        (run.path / "manifest").unlink()
    with pytest.raises(NodeError, match=r"manifest is missing\. Copy that one file"):
        folder.current_run()

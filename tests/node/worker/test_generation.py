"""A worker's loop, between a mock trainer and a mock engine."""

import asyncio
import threading

from kit.models import job
from kit.nodes import eventually
from kit.runs import TRAINER
from rollswarm.node.inference.engine import Engine
from rollswarm.node.policy.compute import Compute
from rollswarm.node.records import Lease, Slot
from rollswarm.node.report.activity import Activity
from rollswarm.node.worker.generation import answer_leases
from rollswarm.node.worker.lease_client import Assignment


class Shift(Engine):
    """Plays the trainers, the weights and the engine, which finishes a job at each `go`."""

    max_rows = 8

    def __init__(self, pruned=()):
        self.offers, self.go = asyncio.Queue(), threading.Semaphore(0)
        self.streams, self.delivered, self.given_up = [], [], []
        self._pruned, self._version = pruned, None
        self.task = asyncio.create_task(
            answer_leases(self, self, self, Compute("cpu", 1), Activity(), lambda: self.max_rows)
        )

    def offer(self, version, *names):
        slot = Slot(step=1, index=0, task=0, nonce=bytes(32), version=version)
        leases = (
            Lease(run=bytes(32), worker=TRAINER.id, serial=name, slot=slot, job=job([5], name=name))
            for name in names
        )
        self.offers.put_nowait([Assignment("trainer", b"", lease) for lease in leases])

    async def assignments(self, rows, is_idle):
        return await self.offers.get()

    def deliver(self, assignment, completions):
        self.delivered.append(assignment.lease.serial)

    def give_up(self, assignments):
        self.given_up += (assignment.lease.serial for assignment in assignments)

    async def move_to(self, version):
        self._version = version
        return version not in self._pruned

    async def follow_rollback(self):
        pass

    def stream(self, waiting, progress):
        self.streams.append((self._version, names := []))
        while waiting:
            names.append(int.from_bytes((running := waiting.popleft()).nonce))
            assert self.go.acquire(timeout=60)
            yield running, ()


async def test_leases_join_the_running_stream_of_their_version_and_each_answer_leaves_at_once():
    shift = Shift()
    shift.offer(0, 1)
    await eventually(lambda: shift.streams == [(0, [1])])
    for version, name in [(0, 2), (1, 3), (1, 4), (1, 5)]:
        shift.offer(version, name)
    await eventually(lambda: shift.offers.qsize() == 1)  # Two batches are in hand.
    shift.go.release()
    await eventually(lambda: shift.delivered == [1] and shift.offers.empty())
    shift.go.release(4)
    await eventually(lambda: shift.delivered == [1, 2, 3, 4, 5])
    assert shift.streams == [(0, [1, 2]), (1, [3, 4, 5])]
    shift.task.cancel()


async def test_leases_are_given_up_when_their_version_is_out_of_reach_or_the_work_is_cancelled():
    shift = Shift(pruned={0})
    shift.offer(0, 1, 2)
    shift.offer(1, 3, 4)
    await eventually(lambda: shift.streams == [(1, [3])])
    assert shift.given_up == [1, 2]
    shift.task.cancel()
    await asyncio.wait([shift.task])
    shift.go.release()
    assert shift.given_up == [1, 2, 3, 4] and not shift.delivered

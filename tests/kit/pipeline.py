"""A trainer's real lease table and its workers, in seeded virtual time."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from kit.runs import TRAINER, state
from rollswarm.node.records import Answer, Lease
from rollswarm.node.rollouts.lease_table import LeaseTable
from rollswarm.node.rollouts.plan import job_for, open_steps, plan
from rollswarm.node.rollouts.reputation import Reputations
from rollswarm.node.rollouts.verification import GroupVerdict
from rollswarm.swarm.identity import Identity
from rollswarm.verify import Evidence, Tolerance

TICK = 0.1
GOOD = GroupVerdict(None, evidence=(Evidence((0.0,), (1.0,)),))


@dataclass(eq=False)
class Worker:
    """A batch of n groups takes it `overhead` + n × `seconds`, and they are answered together."""

    seconds: float
    batch: int = 1
    overhead: float = 0.0
    asks_for: int = 0
    """Groups at once, if not its `batch`."""
    hand: list = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    lapses: int = 0
    _running: int = 0
    _ends: float = 0.0

    def finished(self, now):
        count = self._running if now >= self._ends else 0
        done, self.hand, self._running = self.hand[:count], self.hand[count:], self._running - count
        return done

    def start(self, now, random):
        if self.hand and not self._running:
            versions = [lease.open(Lease).slot.version for lease in self.hand[: self.batch]]
            self._running = versions.count(versions[0])
            self._ends = (
                now + (self.overhead + self._running * self.seconds) * random.uniform(0.9, 1.1) - TICK / 2
            )
            self.batches.append(self._running)


class Pipeline:
    def __init__(self, workers, groups, max_lag=1, learning=0.5, seed=0):
        self.lease_table = LeaseTable(bytes(32), TRAINER, Reputations())
        self.keys = {worker: Identity(number.to_bytes(32)) for number, worker in enumerate(workers)}
        self.now, self.commits = 0.0, []
        self.accepted = Counter()
        self._training = {"groups_per_step": groups, "max_lag": max_lag, "steps": 1000}
        self._learning, self._learnt, self._random = learning, None, Random(seed)
        self._post()

    def join(self, worker):
        """After those that are here have asked once."""
        for present in self.keys:
            self._work(present)
        self.keys[worker] = Identity(len(self.keys).to_bytes(32))

    def run(self, steps, patience=1000):
        """Returns the groups a second over so many more steps."""
        started, last = self.now, len(self.commits) + steps
        while len(self.commits) < last:
            assert self.now - started < patience * steps, "the run is stuck"
            self.now += TICK
            for worker in self._random.sample(list(self.keys), len(self.keys)):
                self._work(worker)
            self._train()
        return steps * self._training["groups_per_step"] / (self.now - started)

    def _work(self, worker):
        lease_table, key = self.lease_table, self.keys[worker]
        for lease in worker.finished(self.now):
            lease_table.receive(
                key.id, lease.id, Answer(lease=lease.id, completions=()).sign(key), (), self.now
            )
        proven = [worker for worker in self.keys if lease_table.reputations[self.keys[worker].id].is_trusted]
        rows = 2 * (worker.asks_for or worker.batch)
        worker.hand += lease_table.issue(key.id, rows, self.now, [lease.id for lease in worker.hand])
        for trusted in proven:
            trusted.lapses += not lease_table.reputations[self.keys[trusted].id].is_trusted
        worker.start(self.now, self._random)

    def _train(self):
        lease_table, step = self.lease_table, len(self.commits) + 1
        if self._learnt is None:
            while delivery := lease_table.next_answer(self.now):
                lease_table.apply_verdict(delivery, GOOD, Tolerance(), self.now)
            if lease_table.filled_count(step) == self._training["groups_per_step"]:
                workers = {key.id: worker for worker, key in self.keys.items()}
                self.accepted.update(workers.get(group.worker) for group in lease_table.finish_step(step))
                self._learnt = self.now + self._learning
        elif self.now >= self._learnt:
            self._learnt = None
            self.commits.append(self.now)
            self._post()

    def _post(self):
        now = state(len(self.commits), **self._training)
        self.lease_table.retire(now.step)
        for step in open_steps(now):
            self.lease_table.open_step(
                step, plan(now, step), lambda slot: job_for(slot, [5], now.recipe.sampling, (1,))
            )

"""Evidence on answers, from whichever passes over their tokens: the training pass, or one of our own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...verify import Evidence, Tolerance, dice, examine, judge
from ...verify.proof import BYTES_PER_TOKEN
from ..policy.pack import Transcript
from ..policy.packing import Packer
from ..records import Completion, Job, Rollout, Row, rollout_of, unpack_ids


class Refuted(Exception):
    """Stops a pass that holds a completion whose proof does not pass."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job
        """The one that it answers, if any is to blame."""


@dataclass
class Case:
    job: Job
    row: Row
    completion: Completion
    evidence: Evidence = field(default=Evidence((), ()))
    logprobs: bytes = b""

    @property
    def transcript(self) -> Transcript:
        return Transcript.of_turn(unpack_ids(self.row.prompt), unpack_ids(self.completion.tokens))

    @property
    def is_heard(self) -> bool:
        return len(self.logprobs) == len(self.completion.tokens)

    def hear(self, logits: Tensor, logprobs: Tensor) -> None:
        """The next of its tokens."""
        start, stop = len(self.evidence), len(self.evidence) + len(logits)
        ids = unpack_ids(self.completion.tokens)[start:stop]
        proof = self.completion.proof[BYTES_PER_TOKEN * start : BYTES_PER_TOKEN * stop]
        [key] = dice(self.job.nonce, [self.row.sample])
        more = examine(logits, ids, proof, key, self.job.temperature, start=start)
        self.evidence = Evidence.pool([self.evidence, more])
        self.logprobs += logprobs.cpu().numpy().astype("<f4").tobytes()


Timed = Callable[[], AbstractContextManager[None]]


class Docket:
    """A witness that shows a pass's logits to the cases that they bear on."""

    def __init__(
        self, cases: Iterable[Case], strict: Tolerance | None = None, timed: Timed = nullcontext
    ) -> None:
        """With `strict`, raise Refuted at the first completion that is outside that tolerance."""
        self._strict = strict
        self._timed = timed
        self._cases: defaultdict[Transcript, list[Case]] = defaultdict(list)
        for case in cases:
            self._cases[case.transcript].append(case)

    def __call__(self, transcript: Transcript, start: int, logits: Tensor, logprobs: Tensor) -> None:
        with self._timed():
            for case in self._cases.get(transcript, ()):
                if not (start or case.is_heard):  # The pass before ran out of memory in the middle of it.
                    case.evidence, case.logprobs = Evidence((), ()), b""
                if start == len(case.evidence):
                    case.hear(logits, logprobs)
                    self._rule(case)

    def unheard(self, among: Iterable[Transcript] | None = None) -> list[Case]:
        transcripts = self._cases if among is None else dict.fromkeys(among)
        return [case for each in transcripts for case in self._cases.get(each, ()) if not case.is_heard]

    def adopt(self, case: Case, evidence: Evidence, logprobs: bytes) -> None:
        """What another rank of this trainer has heard of one of our cases."""
        case.evidence, case.logprobs = evidence, logprobs
        self._rule(case)

    def _rule(self, case: Case) -> None:
        if self._strict and case.is_heard and not judge(case.evidence, self._strict).accepted:
            raise Refuted(case.job)


class Hearing:
    """Of screened answers that have one version and one temperature."""

    def __init__(
        self,
        answers: Sequence[tuple[Job, Sequence[Completion]]],
        strict: Tolerance | None = None,
        timed: Timed = nullcontext,
    ) -> None:
        self._answers = [
            [Case(job, *each) for each in zip(job.rows, completions, strict=True)]
            for job, completions in answers
        ]
        self.witness = Docket((case for answer in self._answers for case in answer), strict, timed)

    @torch.no_grad()
    def finish(self, packer: Packer) -> list[list[tuple[Evidence, Rollout]]]:
        """Run whatever no pass has shown us yet. Gives each row of each answer."""

        def run() -> None:
            unheard = {case.transcript: case.job for case in self.witness.unheard()}
            for pack in packer.forward(list(unheard)):
                pack.read(unheard[pack.members[0]].temperature, witness=self.witness)

        packer.within_memory(run)
        return [
            [
                (each.evidence, rollout_of(each.job, each.row, each.completion, each.logprobs))
                for each in answer
            ]
            for answer in self._answers
        ]

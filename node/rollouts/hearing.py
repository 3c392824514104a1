"""Evidence on answers, from whichever passes over their tokens: the training pass, or one of our own."""

from collections import defaultdict
from collections.abc import Sequence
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
class _Case:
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


class Hearing:
    """Of screened answers that have one version and one temperature."""

    def __init__(
        self, answers: Sequence[tuple[Job, Sequence[Completion]]], strict: Tolerance | None = None
    ) -> None:
        """With `strict`, raise Refuted at the first completion that is outside that tolerance."""
        self._answers = [
            [_Case(job, *each) for each in zip(job.rows, completions, strict=True)]
            for job, completions in answers
        ]
        self._strict = strict
        self._cases: defaultdict[Transcript, list[_Case]] = defaultdict(list)
        for case in (case for answer in self._answers for case in answer):
            self._cases[case.transcript].append(case)

    def witness(self, transcript: Transcript, start: int, logits: Tensor, logprobs: Tensor) -> None:
        for case in self._cases.get(transcript, ()):
            if not (start or case.is_heard):  # The pass before ran out of memory in the middle of it.
                case.evidence, case.logprobs = Evidence((), ()), b""
            if start == len(case.evidence):
                case.hear(logits, logprobs)
                if self._strict and case.is_heard and not judge(case.evidence, self._strict).accepted:
                    raise Refuted(case.job)

    @torch.no_grad()
    def finish(self, packer: Packer) -> list[list[tuple[Evidence, Rollout]]]:
        """Run whatever no pass has shown us yet. Gives each row of each answer."""

        def run() -> None:
            unheard = {
                each: cases[0].job
                for each, cases in self._cases.items()
                if not all(case.is_heard for case in cases)
            }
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

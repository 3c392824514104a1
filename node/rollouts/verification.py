"""Verifying a worker's answer: did the leased version, with the leased seeds, sample these tokens?

`verify_answer` is the main function. It runs the model over the answer's tokens, and returns rollouts that
may be trained on, or the reason why they may not. Verification has three layers:

| Layer | Job |
|---|---|
| the `verify` package | the mathematics: compares one completion's proof with logits. It runs no model |
| this module | runs the model to get those logits, and gives one verdict for a whole answer |
| `trainer.verifier` | picks the version and the tolerances, calls this module, and bans cheats |

The logits need not come from a pass of our own. `VerificationPass` can also take them from a forward pass
that goes on to train: see `optim.one_pass`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...verify import Evidence, Outcome, Tolerance, dice, examine, flaw, judge
from ...verify.proof import BYTES_PER_TOKEN
from ..inference.pack import TokenSequence
from ..inference.packing import Packer
from ..recipe import Verification
from ..records import (
    BYTES_PER_ID,
    Completion,
    DiscardReason,
    Group,
    Job,
    Lease,
    ProofTrace,
    Rollout,
    Row,
    SignedAnswer,
    Slot,
    Turn,
    build_rollout,
    pack_bfloat16,
    unpack_ids,
)

Timed = Callable[[], AbstractContextManager[None]]
"""Opens a block whose duration counts as time spent verifying."""


def verify_answer(
    packer: Packer,
    job: Job,
    completions: Sequence[Completion],
    tolerance: Tolerance,
    slot: Slot | None = None,
) -> "GroupVerdict":
    """Verify a worker's answer to `job`. The packer's policy must be the leased version.

    `slot` is as in `VerificationPass.finish`.
    """
    malformed = check_form(job, completions, packer.policy.vocab_size)
    if malformed is not None:
        return malformed
    return decide_verdict(VerificationPass(job, completions).finish(packer, slot), tolerance)


@dataclass(frozen=True)
class GroupVerdict:
    """The verdict on a whole answer, which is that of its worst completion."""

    discard_reason: DiscardReason | None
    """Why the answer may not be trained on, or None if it is accepted."""
    detail: str = ""
    evidence: tuple[Evidence, ...] = ()
    """One for each completion, or none if the answer was malformed."""
    rollouts: tuple[Rollout, ...] = ()
    """Empty unless the answer is accepted."""

    @property
    def rejected(self) -> bool:
        """Whether the answer failed by more than honest arithmetic could explain."""
        return self.discard_reason not in (None, DiscardReason.INCONCLUSIVE)

    @property
    def traces(self) -> tuple[ProofTrace, ...]:
        """The evidence, in the compact form that batches and bans store."""
        return tuple(
            ProofTrace(errors=pack_bfloat16(evidence.errors), leads=pack_bfloat16(evidence.leads))
            for evidence in self.evidence
        )

    def to_group(self, lease: Lease, signed: SignedAnswer) -> Group:
        """Build the group of an accepted answer."""
        assert self.discard_reason is None, "nothing unverified is learned"
        turn = Turn(
            lease=signed.lease,
            answer=signed.answer,
            traces=self.traces,
            logit_error=max(evidence.logit_error for evidence in self.evidence),
            least_lead=min(evidence.least_lead for evidence in self.evidence),
        )
        return Group(
            slot=lease.slot, temperature=lease.job.temperature, turns=(turn,), rollouts=self.rollouts
        )


def check_form(job: Job, completions: Sequence[Completion], vocabulary: int) -> GroupVerdict | None:
    """Check an answer's form, without the model. Return the verdict if it is malformed, or else None."""
    if len(completions) != len(job.rows):
        return GroupVerdict(
            DiscardReason.MALFORMED, f"{len(completions)} completions for {len(job.rows)} rows"
        )
    for row, completion in zip(job.rows, completions, strict=True):
        tokens = () if len(completion.tokens) % BYTES_PER_ID else unpack_ids(completion.tokens)
        problem = flaw(
            tokens, completion.proof, limit=row.limit, stop_ids=job.stop_ids, vocabulary=vocabulary
        )
        if problem:
            return GroupVerdict(DiscardReason.MALFORMED, f"sample {row.sample}: {problem}")
    return None


def collect_evidence(
    packer: Packer, job: Job, completions: Sequence[Completion]
) -> list[tuple[Evidence, Rollout]]:
    """Run a teacher-forced pass over a well-formed answer, and return each row's evidence and rollout.

    The packer's policy must be the leased version. The answer is run alone, so its log-probabilities do not
    depend on what else had arrived.
    """
    return VerificationPass(job, completions).finish(packer)


def decide_verdict(observed: Sequence[tuple[Evidence, Rollout]], tolerance: Tolerance) -> GroupVerdict:
    """Decide the verdict on an answer from each of its rows' evidence and rollout."""
    evidence, rollouts = zip(*observed, strict=True)
    verdicts = (judge(row_evidence, tolerance) for row_evidence in evidence)
    worst = max(verdicts, key=lambda verdict: list(Outcome).index(verdict.outcome))
    if worst.reason is None:
        return GroupVerdict(None, evidence=evidence, rollouts=rollouts)
    refusal = (
        DiscardReason(worst.reason.value) if worst.outcome is Outcome.REJECT else DiscardReason.INCONCLUSIVE
    )
    detail = (
        f"mean logit error {worst.evidence.logit_error:.2g}, "
        f"smallest sampling margin {worst.evidence.least_lead:.2g}"
    )
    return GroupVerdict(refusal, detail, evidence)


def is_rejected(evidence: Sequence[Evidence], tolerance: Tolerance) -> bool:
    """Return whether any completion's evidence is rejected under this tolerance."""
    return any(judge(row_evidence, tolerance).outcome is Outcome.REJECT for row_evidence in evidence)


def tolerance_of(verification: Verification) -> Tolerance:
    """Convert a run's verification settings to the `verify` package's tolerances."""
    return Tolerance(**verification.tolerances)


# Collecting evidence from any pass over the tokens: the training pass, or one of our own.


@dataclass
class CompletionCheck:
    """The verification of one completion, which advances as a pass yields its logits in chunks."""

    job: Job
    row: Row
    completion: Completion
    evidence: Evidence = field(default=Evidence((), ()))
    """For the tokens that have been checked so far."""
    logprobs: bytes = b""
    """Our own float32 log-probabilities of those tokens."""

    @property
    def sequence(self) -> TokenSequence:
        """The prompt and the completion, as the model reads them."""
        return TokenSequence.of_turn(unpack_ids(self.row.prompt), unpack_ids(self.completion.tokens))

    @property
    def is_complete(self) -> bool:
        """Whether every token has been checked."""
        return len(self.logprobs) == len(self.completion.tokens)  # Both have four bytes a token.

    def consume(self, logits: Tensor, logprobs: Tensor) -> None:
        """Check the next tokens, given their `logits` [tokens, vocabulary] and `logprobs` [tokens]."""
        start = len(self.evidence)
        stop = start + len(logits)
        ids = unpack_ids(self.completion.tokens)[start:stop]
        proof = self.completion.proof[BYTES_PER_TOKEN * start : BYTES_PER_TOKEN * stop]
        [seed] = dice(self.job.nonce, [self.row.sample])
        new_evidence = examine(logits, ids, proof, seed, self.job.temperature, start=start)
        self.evidence = Evidence.pool([self.evidence, new_evidence])
        self.logprobs += logprobs.numpy().astype("<f4").tobytes()


class ProofChecker:
    """A logits hook that passes each sequence's logits to the checks of the completions with those tokens."""

    def __init__(self, checks: Iterable[CompletionCheck], timed: Timed = nullcontext) -> None:
        self._timed = timed
        self._checks: defaultdict[TokenSequence, list[CompletionCheck]] = defaultdict(list)
        for row_check in checks:
            self._checks[row_check.sequence].append(row_check)

    def __call__(self, sequence: TokenSequence, start: int, logits: Tensor, logprobs: Tensor) -> None:
        logprobs = logprobs.cpu()  # Wait for a GPU's forward pass outside of the timer.
        with self._timed():
            for row_check in self._checks.get(sequence, ()):
                if start == 0 and not row_check.is_complete:
                    # An earlier pass may have run out of memory halfway through this completion.
                    row_check.evidence = Evidence((), ())
                    row_check.logprobs = b""
                if start == len(row_check.evidence):
                    row_check.consume(logits, logprobs)

    def pending_checks(self, among: Iterable[TokenSequence] | None = None) -> list[CompletionCheck]:
        """Return the checks that are not complete: all of them, or only those of the sequences `among`."""
        sequences = self._checks if among is None else dict.fromkeys(among)
        checks = (row_check for sequence in sequences for row_check in self._checks.get(sequence, ()))
        return [row_check for row_check in checks if not row_check.is_complete]


class VerificationPass:
    """The verification of one well-formed answer.

    Give `proof_checker` as the logits hook to any pass over `sequences`, or to none, and then call `finish`.
    """

    def __init__(self, job: Job, completions: Sequence[Completion], timed: Timed = nullcontext) -> None:
        self._job = job
        rows = zip(job.rows, completions, strict=True)
        self._checks = [CompletionCheck(job, row, completion) for row, completion in rows]
        self.proof_checker = ProofChecker(self._checks, timed)

    @property
    def sequences(self) -> tuple[TokenSequence, ...]:
        """Each row's prompt and completion."""
        return tuple(row_check.sequence for row_check in self._checks)

    @torch.no_grad()
    def finish(self, packer: Packer, slot: Slot | None = None) -> list[tuple[Evidence, Rollout]]:
        """Run the completions that no pass has covered, and return each row's evidence and rollout.

        Given their `slot`, the turns of episodes use the packer's cache. The caller drops that afterwards.
        """
        forward = partial(packer.forward_cached, slot) if slot and self._job.may_continue else packer.forward

        def run_remaining() -> None:
            pending = dict.fromkeys(row_check.sequence for row_check in self.proof_checker.pending_checks())
            for pack in forward(list(pending)) if pending else ():
                pack.compute_logprobs(self._job.temperature, logits_hook=self.proof_checker)

        packer.retry_on_oom(run_remaining)
        return [_result_of(row_check) for row_check in self._checks]


def _result_of(row_check: CompletionCheck) -> tuple[Evidence, Rollout]:
    rollout = build_rollout(row_check.job, row_check.row, row_check.completion, row_check.logprobs)
    return row_check.evidence, rollout

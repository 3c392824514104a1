"""Stored groups and dossiers as people read them. They hold no more of a task than its prompt."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..recipe import Accept, Verification
from ..records import (
    Answer,
    Batch,
    Completion,
    Dossier,
    Exhibit,
    Group,
    Lease,
    Offer,
    Refusal,
    Trace,
    unpack_floats,
    unpack_halves,
    unpack_ids,
)
from .panels import GroupRow, Sample, Token, Transcript
from .spelling import Spelling

MAX_TOKENS = 1 << 15
"""That one reply shows singly. Past its share of them, the rest of a completion is one piece of text."""
_PROMPT_END = 200
_NO_TRACE = Trace(errors=b"", leads=b"")


def is_shown(group: Group) -> bool:
    return bool(group.rollouts and (group.turns or group.offer))


def rows_of(batch: Batch, spelling: Spelling) -> list[GroupRow]:
    def row(group: Group) -> GroupRow:
        rewards = [each.reward for each in group.rollouts]
        valid = [each for each in rewards if each is not None]
        end = _prompt_of(group)[-2 * _PROMPT_END :]
        is_left_out = group.slot.index in batch.left_out
        use = "replaced" if group.replaced else "flat" if group.is_flat else "learned"
        return GroupRow(
            step=group.slot.step,
            index=group.slot.index,
            worker=group.worker,
            version=_version_of(group),
            prompt=spelling.text(end, special=False).strip()[-_PROMPT_END:],
            rewards=rewards,
            reward=_finite(sum(each / len(valid) for each in valid)) if valid else None,
            use="left_out" if is_left_out else use,
            is_shared=group.offer is not None,
        )

    return [row(group) for group in batch.groups if is_shown(group)]


@dataclass(frozen=True)
class Transcriber:
    spelling: Spelling
    verification: Verification
    """As it stood when the verdicts were given."""
    accept: Accept = "verified"

    def accepted(self, group: Group) -> Transcript:
        """A shared group's proof is of the sender's tokens, so none of it belongs beside ours."""
        turn, samples = None if group.offer else group.turns[-1], []
        completions = Answer.decode(turn.answer.body).completions if turn else ()
        proofs = [each.proof for each in completions] if turn else itertools.repeat(b"")
        for at, (rollout, proof) in enumerate(zip(group.rollouts, proofs, strict=False)):
            kept = rollout.kept
            said = kept.segments[-1]
            tokens = self._tokens(
                Completion(tokens=said.tokens, proof=proof),
                _trace(turn, at) if turn else _NO_TRACE,
                said.behaviour_logprobs or b"",
                MAX_TOKENS // len(group.rollouts),
                is_accused=False,
            )
            scores = {name: values[at] for name, values in group.scores.items() if at < len(values)}
            samples.append(_sample(tokens, kept.stopped, rollout.reward, scores))
        return Transcript(
            step=group.slot.step,
            index=group.slot.index,
            worker=group.worker,
            version=_version_of(group),
            prompt=self.spelling.text(_prompt_of(group)),
            samples=samples,
            verdict="accepted" if turn or self.accept == "verified" else "unverified",
            is_shared=turn is None,
            logit_error=turn.logit_error if turn else None,
            least_lead=turn.least_lead if turn else None,
            tolerances=self._tolerances,
        )

    def accused(self, dossier: Dossier) -> list[Transcript]:
        refusals = itertools.chain(dossier.refusals, itertools.repeat(None))
        return [
            self._exhibit(exhibit, refusal, MAX_TOKENS // len(dossier.exhibits))
            for exhibit, refusal in zip(dossier.exhibits, refusals, strict=False)
        ]

    def _exhibit(self, exhibit: Exhibit, refusal: Refusal | None, most: int) -> Transcript:
        """Its answer may be malformed in any way."""
        lease, answer = Lease.decode(exhibit.lease.body), Answer.decode(exhibit.answer.body)
        job, samples = lease.job, []
        for at, (row, completion) in enumerate(zip(job.rows, answer.completions, strict=False)):
            said = Completion(tokens=completion.tokens[: 4 * row.limit], proof=completion.proof)
            tokens = self._tokens(said, _trace(exhibit, at), b"", most // len(job.rows), is_accused=True)
            stopped = any(last in job.stop_ids for last in unpack_ids(said.tokens)[-1:])
            samples.append(_sample(tokens, stopped, None, {}))
        errors = [fmean(unpack_halves(each.errors) or [0]) for each in exhibit.traces]
        leads = [lead for each in exhibit.traces for lead in unpack_halves(each.leads)]
        return Transcript(
            step=lease.slot.step,
            index=lease.slot.index,
            worker=lease.worker,
            version=lease.slot.version,
            prompt=self.spelling.text(unpack_ids(job.rows[0].prompt)),
            samples=samples,
            verdict=refusal.value if refusal else "accepted",
            logit_error=_finite(max(errors, default=None), 3),
            least_lead=_finite(min(leads, default=None), 3),
            tolerances=self._tolerances,
        )

    def _tokens(
        self, said: Completion, trace: Trace, logprobs: bytes, most: int, *, is_accused: bool
    ) -> list[Token]:
        ids, errors, bounds = unpack_ids(said.tokens), unpack_halves(trace.errors), self.verification
        # The tolerance is on a completion's mean error, so a token's counts only if that is too high.
        errs = is_accused and not sum(errors) <= bounds.logit_error * len(errors)
        columns = unpack_floats(said.proof), errors, unpack_halves(trace.leads), unpack_floats(logprobs)
        padded = (itertools.chain(each, itertools.repeat(None)) for each in columns)
        pieces = self.spelling.pieces(ids[: most + 8])[:most]  # The last may hold part of a character.
        tokens = [
            Token(
                text=piece,
                logit=_finite(logit, 7),
                logit_error=_finite(error, 3),
                lead=_finite(lead, 3),
                logprob=_finite(logprob, 7),
                doubtful=not (lead or 0) >= -bounds.margin
                or (errs and not (error or 0) <= bounds.logit_error),
            )
            for piece, logit, error, lead, logprob in zip(pieces, *padded, strict=False)
        ]
        if len(ids) > most:
            rest = self.spelling.text(ids)[sum(map(len, pieces)) :]
            tokens.append(
                Token(text=rest, logit=None, logit_error=None, lead=None, logprob=None, doubtful=False)
            )
        return tokens

    @property
    def _tolerances(self) -> dict[str, float]:
        return self.verification.model_dump(exclude={"numerics"})


def _sample(
    tokens: list[Token], stopped: bool, reward: float | None, scores: dict[str, float | None]
) -> Sample:
    text = "".join(each.text for each in tokens)
    return Sample(text=text, tokens=tokens, stopped=stopped, reward=reward, scores=scores)


def _version_of(group: Group) -> int:
    return Offer.decode(group.offer.body).version if group.offer else group.slot.version


def _prompt_of(group: Group) -> Sequence[int]:
    return unpack_ids(b"".join(each.tokens for each in group.rollouts[0].segments[:-1]))


def _trace(exhibit: Exhibit, at: int) -> Trace:
    return exhibit.traces[at] if at < len(exhibit.traces) else _NO_TRACE


def _finite(value: float | None, digits: int = 17) -> float | None:
    """To as many digits as were stored."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None

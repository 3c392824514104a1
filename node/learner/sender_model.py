"""Another learner's policy on this machine, against which its offers are verified."""

import logging
import unicodedata
from typing import Self

import torch

from ...swarm.errors import BadMessage
from ..errors import NodeError, describe_error
from ..inference.packing import Packer
from ..planning.machine import build_for_inference
from ..policy.versions import Versions
from ..recipe import Recipe
from ..records import DiscardReason, Offer, unpack_ids
from ..report.detokenize import Detokenizer
from ..rollouts.plan import job_for
from ..rollouts.verification import verify_answer
from ..run.folder import Run
from ..tasks.task import Task
from .offers import TOLERANCE, slot_of

MAX_TEMPLATE_CHARACTERS = 4096
"""The most characters that a sender's chat template may add to a task."""

log = logging.getLogger(__name__)


class SenderModel:
    """A sender's model, for use on the model thread.

    The sender is untrusted, so no code of its own is run, not even its chat template.
    """

    def __init__(self, run: Run, versions: Versions, detokenizer: Detokenizer) -> None:
        self.run = run
        self.versions = versions
        self._detokenizer = detokenizer
        self._packer = Packer(versions.policy)

    @classmethod
    def of(cls, run: Run, device: torch.device) -> Self:
        """Build the model of the sender's `run`, whose tokenizer must be on this disk. Raises NodeError."""
        detokenizer = Detokenizer.load(run.shards.read(run.manifest.model.tokenizer))
        if not detokenizer.has_tokenizer:
            raise NodeError("Its tokenizer is of a kind that cannot be read safely.")
        return cls(run, Versions(build_for_inference(run, device), run), detokenizer)

    def verify(self, offer: Offer, task: Task, system: str | None, recipe: Recipe) -> DiscardReason | None:
        """Verify an offer. Returns None if it passes, or else the reason to discard it.

        It passes if the sender's committed policy sampled just these texts, for `task`, with the run's seeds.
        """
        try:
            return self._verify(offer, task, system, recipe)
        except Exception as error:  # An untrusted peer's architecture or patch may raise anything.
            log.info("cannot check an offer of %s: %r", self.run.manifest.trainer, describe_error(error))
            return DiscardReason.UNVERIFIED

    def _verify(self, offer: Offer, task: Task, system: str | None, recipe: Recipe) -> DiscardReason | None:
        run = self.run
        prompt = unpack_ids(offer.prompt)
        if offer.chain != run.id or offer.version > run.state.step:
            raise BadMessage("it is of a version that we do not hold")
        if offer.policy_hash != run.ledger.commit_of(offer.version).policy_hash:
            return DiscardReason.WRONG_WEIGHTS
        job = job_for(
            slot_of(offer, recipe.training.seed), prompt, recipe.sampling, run.manifest.model.stop_ids
        )
        if not self.versions.policy.can_run(job):
            return DiscardReason.MALFORMED
        if not self._is_prompt_for(prompt, task, system):
            return DiscardReason.WRONG_QUESTION
        if (
            self.versions.last_verified != (offer.version, offer.policy_hash)
            or self.versions.held != offer.version
        ):
            self.versions.checkout_verified(offer.version)
        verdict = verify_answer(self._packer, job, offer.completions, TOLERANCE)
        if verdict.discard_reason is not None:
            return verdict.discard_reason
        for reply, rollout in zip(offer.replies, verdict.rollouts, strict=True):
            if (reply.text, reply.stopped) != (self._detokenizer.reply(rollout.sampled_ids), rollout.stopped):
                return DiscardReason.MALFORMED
        return None

    def _is_prompt_for(self, prompt: tuple[int, ...], task: Task, system: str | None) -> bool:
        """Return whether the prompt holds each of the task's messages in turn, and little else."""
        if isinstance(task.prompt, str):
            messages = [task.prompt]
        else:
            messages = [message["content"] for message in task.prompt]
        max_length = MAX_TEMPLATE_CHARACTERS + sum(map(len, [system or "", *messages]))
        if task.template_inputs:  # A template may spell a tool out at some length.
            max_length += 2 * len(repr(task.template_inputs))
        text = _normalize(self._detokenizer.reply(prompt))
        if len(text) > max_length:
            return False
        if _contains_in_order(text, messages):
            return True
        # A task that was rendered already has control tokens of its own, so look with those kept too.
        return _contains_in_order(_normalize(self._detokenizer.text(prompt)), messages)


def _contains_in_order(text: str, messages: list[str]) -> bool:
    cursor = 0
    for message in map(_normalize, messages):
        found = text.find(message, cursor)
        if found < 0:
            return False
        cursor = found + len(message)
    return True


def _normalize(text: str) -> str:
    """Remove what tokenizers and templates may change: Unicode forms, case and whitespace."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())

"""The backend of `rollswarm serve`: a run's policy, sampled on this machine as each request asks."""

import asyncio
import datetime
import secrets
from collections.abc import Sequence
from typing import Any

from ....swarm.wire import derive
from ...config.settings import TaskSettings
from ...lifecycle import supervise
from ...policy.tokenizer import load_tokenizer
from ...policy.versions import Versions
from ...records import Completion, Job, Rollout, Row, Segment, unpack_ids
from ...run.folder import Run
from ..prompts import Prompts
from ..task import Task
from .codec import Codec
from .errors import unsupported
from .generation import Generation, Generator
from .history import History
from .query import MODEL_NAME, Choice, Draft, Listener, Query

GREEDY_TEMPERATURE = 1e-5
"""What stands for 0. A token's logit must be within about 1e-4 of the best for it to be sampled."""
_DRAFT_SECONDS = 0.03
"""How often the tokens so far are decoded, for streaming and for stop strings."""


class ServedPolicy:
    """A `Backend` that keeps nothing between requests, and renders each as the chat template does."""

    def __init__(self, run: Run, versions: Versions, generator: Generator) -> None:
        """Load the run's tokenizer, which must be on this disk. It blocks."""
        self._run = run
        self._versions = versions
        self._generator = generator
        model = run.manifest.model
        policy = versions.policy
        # A run's task settings are in its owner's run file alone, so the template gets none.
        self._task = Task("the request", "", {})
        self._prompts = Prompts(
            load_tokenizer(run.shards.read(model.tokenizer), model.config),
            TaskSettings(source="requests"),
            policy.max_sequence_length,
            run.state.recipe.sampling.max_tokens,
            datetime.date.fromisoformat(model.date),
            vocabulary=policy.vocab_size,
        )

    def describe(self) -> dict[str, Any]:
        version, policy_hash = self._versions.last_verified or (None, b"")
        return {
            "max_model_len": self._prompts.context_length,
            "run_id": self._run.id.hex(),
            "version": version,
            "policy_hash": policy_hash.hex(),
        }

    async def complete(self, query: Query, listener: Listener) -> list[Choice]:
        if query.wants_logprobs:
            raise unsupported("logprobs", "They are computed only in training, when a reply is verified.")
        sampling = self._run.state.recipe.sampling
        codec = Codec(self._task, self._prompts, sampling.max_tokens, sampling.stop, is_capped=False)
        job = await asyncio.to_thread(self._build_job, codec, query)
        generation = Generation(job, is_watched=listener.wants_drafts or bool(query.stop or sampling.stop))

        async def wait_for_choices() -> list[Choice]:
            completions = await generation.completions
            listener.on_model(_model_name(generation))
            return await asyncio.to_thread(_read_choices, codec, query, job, completions)

        self._generator.submit(generation)
        try:
            return await supervise(wait_for_choices(), _watch(codec, query, generation, listener))
        finally:
            self._generator.withdraw(generation)

    def _build_job(self, codec: Codec, query: Query) -> Job:
        encoded = [codec.encode(query, prompt, History()) for prompt in query.prompts]
        rows = [
            Row(prompt=tokens, sample=n, limit=limit) for tokens, limit in encoded for n in range(query.n)
        ]
        job = Job(
            nonce=secrets.token_bytes(32) if query.seed is None else derive("request", str(query.seed)),
            temperature=self._run.state.recipe.sampling.temperature,
            stop_ids=self._run.manifest.model.stop_ids,
            rows=tuple(rows),
        )
        if query.temperature is None:
            return job
        # Not validated: a run's lowest temperature is for the sake of proofs, and nobody checks these.
        return job.model_copy(update={"temperature": max(query.temperature, GREEDY_TEMPERATURE)})


async def _watch(codec: Codec, query: Query, generation: Generation, listener: Listener) -> None:
    """Stream the unfinished rows, and end each at its stop string."""
    seen: dict[int, bytes] = {}

    def read_drafts(rows: dict[int, bytes]) -> list[Draft]:
        job = generation.job
        return [codec.draft(query, index, _as_rollout(job, index, tokens)) for index, tokens in rows.items()]

    while generation.is_watched:
        await asyncio.sleep(_DRAFT_SECONDS)
        longer = {
            index: tokens for index, tokens in generation.so_far.copy().items() if tokens != seen.get(index)
        }
        if not longer:
            continue
        seen |= longer
        listener.on_model(_model_name(generation))
        for draft in await asyncio.to_thread(read_drafts, longer):
            if draft.has_stopped:
                generation.unwanted_rows.add(draft.choice)
            if listener.wants_drafts:
                listener.on_draft(draft)


def _read_choices(codec: Codec, query: Query, job: Job, completions: Sequence[Completion]) -> list[Choice]:
    return [
        codec.read(query, query.prompts[index // query.n], _as_rollout(job, index, completion.tokens))
        for index, completion in enumerate(completions)
    ]


def _as_rollout(job: Job, index: int, tokens: bytes) -> Rollout:
    """Return a row's packed tokens as a rollout, which has no log-probabilities since nobody verified it."""
    segments = Segment(tokens=job.rows[index].prompt), Segment(tokens=tokens, behaviour_logprobs=b"")
    return Rollout(segments=segments, stopped=unpack_ids(tokens)[-1] in job.stop_ids)


def _model_name(generation: Generation) -> str:
    return f"{MODEL_NAME}@{generation.version}"

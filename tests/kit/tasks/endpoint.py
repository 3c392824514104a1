"""A session of the OpenAI-compatible endpoint whose replies are scripted."""

import asyncio
import struct
from collections import deque

from kit.tasks.episodes import DATE
from rollswarm.node.config.settings import TaskSettings
from rollswarm.node.recipe import Sampling
from rollswarm.node.records import Rollout, Segment, pack_ids, unpack_ids
from rollswarm.node.tasks.endpoint.session import Session
from rollswarm.node.tasks.prompts import Prompts
from rollswarm.node.tasks.task import Task


class ScriptedPolicy:
    """Each reply in `script` is a text, a list of ids, or a future of either. It stops on an added token."""

    def __init__(self, tokenizer, *, context=20_000, max_turns=64, max_tokens=600, inputs=None, **tasks):
        self.tokenizer = tokenizer
        self.script = deque()
        self.prompts = []
        self.replies = []
        self.limits = []
        self.asked = asyncio.Semaphore(0)
        self.cancelled = asyncio.Event()
        task = Task("row 1", "Unused.", {}, template_inputs=inputs)
        settings = TaskSettings(source="builtin:arithmetic", **tasks)
        prompts = Prompts(tokenizer, settings, context, max_tokens, DATE, {task.source: []})
        self.session = Session(task, prompts, self._sample, Sampling(max_tokens=max_tokens), max_turns)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def says(self, *replies):
        self.script += replies

    async def _sample(self, prompt, limit):
        self.prompts.append(list(unpack_ids(prompt)))
        self.limits.append(limit)
        reply = self.script.popleft()
        self.asked.release()
        if isinstance(reply, asyncio.Future):
            try:
                reply = await reply
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        ids = (self.ids(reply) if isinstance(reply, str) else reply)[:limit]
        self.replies.append(ids)
        logprobs = struct.pack(f"<{len(ids)}f", *(-0.25 * position for position in range(len(ids))))
        segments = Segment(tokens=prompt), Segment(tokens=pack_ids(ids), behaviour_logprobs=logprobs)
        return Rollout(segments=segments, stopped=ids[-1] in self.tokenizer.added_tokens_decoder)

"""Measure what a group's episodes cost a worker and the verifier, with and without cached keys and values.

Each turn is a sampled reply and an observation of the same length. Times are CPU seconds on one thread.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager

from benchmarks.common import SMALL, from_hub

# isort: split
import torch

from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.records import Job, Row, pack_ids, unpack_ids

GROUP_SIZE, PROMPT_TOKENS, REPLY_TOKENS = 4, 200, 16
TEXT = "You are in a maze. Say which way you go, and then read what you see there. "


class Meter:
    """The CPU time of some blocks, and the tokens that the model runs in them."""

    def __init__(self, policy):
        self._embeddings = policy.model.get_input_embeddings()
        self.seconds = 0.0
        self.tokens = 0

    @contextmanager
    def running(self):
        started = time.process_time()
        with self._embeddings.register_forward_hook(self._count):
            yield
        self.seconds += time.process_time() - started

    def _count(self, _module, inputs, _output):
        self.tokens += inputs[0].numel()

    def __str__(self):
        return f"{self.seconds:.1f} s for {self.tokens} tokens"


@torch.no_grad()
def play(policy, text_ids, turns, is_cached):
    """Play a group's episodes, and print the totals after each number of `turns`."""
    engine, packer = TransformersEngine(policy), Packer(policy)
    assert engine.decoder.shares_prompts and packer.continued_size(1)  # Their probes are not measured.
    worker, verifier = Meter(policy), Meter(policy)
    prompts = [text_ids[:PROMPT_TOKENS]] * GROUP_SIZE
    for turn in range(1, max(turns) + 1):
        rows = [
            Row(prompt=pack_ids(ids), sample=index, limit=REPLY_TOKENS) for index, ids in enumerate(prompts)
        ]
        job = Job(nonce=turn.to_bytes(32), temperature=1, stop_ids=(), rows=(*rows,), may_continue=is_cached)
        with worker.running():
            [completions] = engine.generate([job])
        replies = [unpack_ids(completion.tokens) for completion in completions]
        sequences = list(map(TokenSequence.of_turn, prompts, replies))
        with verifier.running():
            for pack in packer.forward_cached("group", sequences) if is_cached else packer.forward(sequences):
                pack.compute_logprobs(1.0)
        prompts = [[*sequence.tokens, *text_ids[:REPLY_TOKENS]] for sequence in sequences]
        if turn in turns:
            print(f"{turn} turns, cached={is_cached}: worker {worker}, verifier {verifier}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--turns", type=int, nargs="+", default=[2, 20])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        policy, tokenizer, _ = from_hub(arguments.model, scratch)
    text_ids = tokenizer.encode(TEXT * PROMPT_TOKENS)
    for is_cached in (True, False):
        play(policy, text_ids, arguments.turns, is_cached)


if __name__ == "__main__":
    main()

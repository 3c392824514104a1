"""How memory beyond the weights grows with the length of prompts and of completions.

One group is generated, verified and trained on by a one-layer model of width 512, each in a process of its
own. A figure is the growth of that process's highest resident set, after a short warm-up. Linux only.
"""

import ctypes
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.common import heading, parser, row
from kit.models import job, tiny_policy
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.records import Completion, pack_ids, unpack_ids
from rollswarm.node.rollouts.verification import collect_evidence

LENGTHS = (2048, 4096, 8192, 16_384)
SHORT_PROMPT = 128
SHORT_COMPLETION = 380
ROWS = 8
MODEL = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32_768,
    "initializer_range": 0.02,
}
_M_MMAP_THRESHOLD = -3


def generate(policy, group, _completions):
    TransformersEngine(policy).generate([group])


def verify(policy, group, completions):
    collect_evidence(
        Packer(policy),
        group,
        [Completion(tokens=pack_ids(ids), proof=bytes(4 * len(ids))) for ids in completions],
    )


def train(policy, group, completions):
    prompt = unpack_ids(group.rows[0].prompt)
    for pack in Packer(policy).forward([TokenSequence.of_turn(prompt, ids) for ids in completions]):
        torch.cat(pack.compute_logprobs(1.0).logprobs).sum().backward()


def resident(field):
    [line] = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def growth(work, prompt_tokens, completion_tokens):
    # A fixed threshold makes glibc return each freed tensor, so that the peak is that of live memory.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)
    policy = tiny_policy("qwen3", **MODEL)

    def run(prompt_length, completion_length):
        prompt = torch.randint(2, 300, (prompt_length,)).tolist()
        completions = torch.randint(2, 300, (ROWS, completion_length)).tolist()
        work(policy, job(prompt, rows=ROWS, limit=completion_length, stop_ids=()), completions)

    run(200, 8)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the highest resident set.
    before = resident("VmRSS:")
    run(prompt_tokens, completion_tokens)
    return resident("VmHWM:") - before


def main():
    parser(__doc__, gsm8k=False, numerics=False).parse_args()
    heading("What is long", "Work", *(f"{length:,} tokens" for length in LENGTHS), "Largest factor")
    cases = {
        "the prompt": [(length, SHORT_COMPLETION) for length in LENGTHS],
        "the completions": [(SHORT_PROMPT, length) for length in LENGTHS],
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for what, lengths in cases.items():
            for work in (generate, verify, train):
                sizes = [processes.submit(growth, work, *pair).result() for pair in lengths]
                factor = max(longer / shorter for shorter, longer in itertools.pairwise(sizes))
                row(what, work.__name__, *(f"{size / 1e6:,.0f} MB" for size in sizes), f"{factor:.2f}")


if __name__ == "__main__":
    main()

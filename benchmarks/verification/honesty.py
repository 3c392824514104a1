"""How often honest work fails verification, across batch shapes and thread counts.

Tolerances come from the first 16 GSM8K questions, as a run's would; everything verified comes after them.
"""

import tempfile
from collections import Counter

from benchmarks.common import LARGER, SMALL, encode, from_hub, heading, jobs_for, parser, read_gsm8k, row

# isort: split
import torch

from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.packing import Packer
from rollswarm.node.recipe import Sampling
from rollswarm.node.rollouts.calibration import DTYPES, MAX_TOKENS, PROMPTS, calibration_jobs, honest_evidence
from rollswarm.node.rollouts.verification import collect_evidence
from rollswarm.verify import Evidence, Outcome, Suspicion, Tolerance, calibrate, judge

GROUP = 8
CELLS = {  # groups, tokens, rows in a batch, the worker's threads
    SMALL: [
        (208, 16, 64, 1),
        (24, 16, 8, 1),
        (16, 16, 32, 2),
        (2, 16, 1, 1),
        (4, 256, 32, 1),
        (4, 256, 32, 2),
    ],
    LARGER: [(21, 16, 64, 1), (4, 16, 16, 2)],
}
LONG_CELLS = {SMALL: [(1, 2048, 8, 1)]}


def measure(name, cells, questions, numerics, calibrated_tokens):
    with tempfile.TemporaryDirectory() as scratch:
        policy, tokenizer, stop_ids = from_hub(name, scratch)
    packer, prompts = Packer(policy), (encode(tokenizer, question) for question in questions)
    seen = [next(prompts) for _ in range(PROMPTS)]
    tolerance = Tolerance()
    if numerics != "exact":
        sampling = Sampling(max_tokens=calibrated_tokens)
        tolerance = calibrate(honest_evidence(packer, calibration_jobs(seen, sampling), numerics))
    print(f"\n{name}, {numerics}: {tolerance}")
    heading(
        "rollouts",
        "tokens",
        "batch",
        "threads",
        "mean error",
        "worst lead",
        "inconclusive",
        "rejected",
        "peak suspicion",
    )
    suspicion = Suspicion()
    for groups, tokens, batch, threads in cells:
        # The long rollouts have no stop ids, so that each has its full length.
        jobs = jobs_for([next(prompts) for _ in range(groups)], stop_ids * (tokens == 16), GROUP, tokens)
        torch.set_num_threads(threads)
        with policy.computing_in(DTYPES[numerics]):
            engine = TransformersEngine(policy)
            engine.max_rows = batch
            answers = engine.generate(jobs)
        torch.set_num_threads(1)
        evidence, peak = [], 0.0
        for job, answer in zip(jobs, answers, strict=True):
            evidence += (group := [evidence for evidence, _ in collect_evidence(packer, job, answer)])
            suspicion = suspicion.after(group, tolerance)
            peak = max(peak, *vars(suspicion).values())
        outcomes, pooled = (
            Counter(judge(rollout, tolerance).outcome for rollout in evidence),
            Evidence.pool(evidence),
        )
        failures = (outcomes[Outcome.INCONCLUSIVE], outcomes[Outcome.REJECT])
        row(
            len(evidence),
            tokens,
            batch,
            threads,
            f"{pooled.logit_error:.2g}",
            f"{pooled.least_lead:.2g}",
            *failures,
            f"{peak:.2f}",
        )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--long", action="store_true", help="verify one group of 2,048 tokens a rollout")
    arguments = options.parse_args()
    questions = [row["question"] for row in read_gsm8k(arguments.gsm8k)]
    for model, shapes in (LONG_CELLS if arguments.long else CELLS).items():
        longest = max(tokens for _, tokens, _, _ in shapes)
        measure(
            model,
            shapes,
            questions,
            arguments.numerics,
            longest if arguments.long else min(longest, MAX_TOKENS),
        )

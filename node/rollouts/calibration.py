"""Honest work done on purpose: to set a run's tolerances, and to hold a suspect against."""

import torch

from ...swarm.wire import derive
from ...verify import Evidence
from ..policy.engine import Progress
from ..policy.packing import Packer
from ..recipe import Numerics, Sampling
from ..records import Completion, Job, Row, pack_ids
from .checking import observe

PROMPTS, ROWS = 16, 4
MOST_TOKENS = 96

DTYPES: dict[Numerics, torch.dtype] = {"exact": torch.float32, "bf16": torch.bfloat16}


def trial_jobs(prompts: list[list[int]], temperature: float, rows: int, tokens: int) -> list[Job]:
    """With no stop ids, so that every row gives its full length of evidence."""
    return [
        Job(
            nonce=derive("trial", index),
            temperature=temperature,
            stop_ids=(),
            rows=tuple(Row(prompt=pack_ids(prompt), sample=each, limit=tokens) for each in range(rows)),
        )
        for index, prompt in enumerate(prompts)
    ]


def calibration_jobs(prompts: list[list[int]], sampling: Sampling) -> list[Job]:
    return trial_jobs(prompts, sampling.temperature, ROWS, min(sampling.max_tokens, MOST_TOKENS))


def generate_honestly(
    packer: Packer, jobs: list[Job], numerics: Numerics, progress: Progress = lambda done, total: None
) -> list[tuple[Completion, ...]]:
    """As a worker would under `numerics`, with the packer's policy."""
    with packer.engine(DTYPES[numerics]) as engine:
        return engine.generate(jobs, progress)


def honest_evidence(
    packer: Packer, jobs: list[Job], numerics: Numerics, progress: Progress = lambda done, total: None
) -> list[Evidence]:
    answers = generate_honestly(packer, jobs, numerics, progress)
    return [
        seen for job, answer in zip(jobs, answers, strict=True) for seen, _ in observe(packer, job, answer)
    ]

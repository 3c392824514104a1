import pytest

from kit.families import family_model, save_family_model
from kit.models import job
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.policy.model import Policy
from rollswarm.node.recipe import Sampling
from rollswarm.node.records import unpack_ids
from rollswarm.node.rollouts.calibration import calibration_jobs
from rollswarm.node.rollouts.verification import verify_answer
from rollswarm.verify import Tolerance

PROMPTS = [[0, *range(20, 30 + extra)] for extra in range(16)]


@pytest.mark.parametrize(
    ("max_tokens", "context", "reached"), [(16, 9000, 42), (8000, 9000, 8026), (8000, 100, 100)]
)
def test_calibration_reaches_the_last_position_of_the_runs_completions(max_tokens, context, reached):
    rows = [
        row for job in calibration_jobs(PROMPTS, Sampling(max_tokens=max_tokens), context) for row in job.rows
    ]
    assert max(len(unpack_ids(row.prompt)) + row.limit for row in rows) == reached
    assert len(rows) == 64 and sum(row.limit for row in rows) <= 64 * 96


def with_flipping_routers(policy, within):
    """Make each router take the next best expert whenever that trails by less than `within`.

    Rounding does so at real sizes, where there are millions of choices in a group.
    """

    def flip(router, _inputs, outputs):
        logits, _, experts = outputs
        best, candidates = logits.topk(router.top_k + 1)
        is_near_tie = best[:, -2] - best[:, -1] < within
        flips.append(int(is_near_tie.sum()))
        experts[is_near_tie, -1] = candidates[is_near_tie, -1]

    flips = []
    for layer in policy.model.model.layers:
        layer.mlp.gate.register_forward_hook(flip)
    return flips


def test_an_honest_worker_whose_routers_flip_is_accepted_and_another_model_is_not(tmp_path):
    model = save_family_model(tmp_path / "model", "qwen3_moe")
    run_file = write_run(tmp_path, model, sampling={"max_tokens": 32})
    machine = ReferenceTrainer(run_file, tmp_path / "home")
    jobs = [job(prompt, name=name, rows=8, limit=32, stop_ids=()) for name, prompt in enumerate(PROMPTS[:8])]

    def refused(policy, tolerance):
        answers = zip(jobs, TransformersEngine(policy).generate(jobs), strict=True)
        return sum(
            verify_answer(machine.packer, *answer, tolerance).discard_reason is not None for answer in answers
        )

    honest = Policy(family_model("qwen3_moe"))
    flips = with_flipping_routers(honest, within=2e-3)
    assert refused(honest, machine.tolerance) == 0
    assert sum(flips) >= 2 * len(jobs)
    assert refused(honest, Tolerance()) > len(jobs) // 2, "the tolerances of a dense model would refuse it"
    assert refused(Policy(family_model("qwen3_moe", seed=1)), machine.tolerance) == len(jobs)

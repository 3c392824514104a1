"""An unset `sampling.max_tokens` is chosen when a run is created, and stays as it is from then on."""

from contextlib import closing

import pytest
import torch

from kit.models import save_tiny_model
from kit.runs import write_run
from kit.tasks.episodes import staged
from rollswarm.node import RunConfig, evaluate
from rollswarm.node.commands import evaluate as evaluate_command
from rollswarm.node.commands.train import _open_or_create_run
from rollswarm.node.owner.orders import requested_recipe
from rollswarm.node.policy.compute import Compute
from rollswarm.node.recipe import Sampling
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.tasks.max_tokens import choose_max_tokens
from rollswarm.node.tasks.suite import TaskSuite


def rows(longest):
    """Tasks whose longest prompt has this many tokens, of which the template adds 6."""
    return [{"question": "x" * length, "answer": 1} for length in (1, longest - 6, 2)]


WITH_TOOLS = {"source": rows(10), "tools": ["builtin:calculator"]}


@pytest.mark.parametrize(
    ("context", "tables", "chosen"),
    [
        (32_768, {}, 2048),
        (32_768, {"sampling": {"group_size": 256}}, 2048),
        (32_768, {"sampling": {"max_tokens": 256}}, 256),
        (32_768, {"mode": "share"}, 256),
        (4096, {}, 1024),
        (4096, {"tasks": rows(3500)}, 596),
        (4096, {"tasks": rows(3840)}, 256),
        (1024, {"tasks": rows(768)}, 256),
        (512, {}, 256),
        (8192, {"tasks": "builtin:arithmetic"}, 256),
        (32_768, {"tasks": "builtin:arithmetic"}, 2048),
        (8192, {"tasks": WITH_TOOLS}, 256),
        (32_768, {"tasks": WITH_TOOLS, "episodes": {"max_turns": 32}}, 512),
    ],
)
def test_a_new_run_gets_what_its_context_can_spare(context, tables, chosen):
    with staged(None, context, **{"tasks": rows(10), "rewards": "builtin:number"} | tables) as stage:
        assert choose_max_tokens(stage.suite, stage.prompts, context) == chosen
        stage.prompts.with_max_tokens(chosen).check(stage.suite.source.listed)


def test_a_stored_recipe_that_leaves_it_out_still_means_256():
    assert Sampling.decode(b"\x80").max_tokens == 256


def opened(config, home):
    """Return the run's limit, the trainer's, and whether the run file asks for an amendment."""
    folder = Folder(home)
    folder.create()
    compute = Compute("cpu", torch.get_num_threads())
    with closing(TaskSuite.load(config.settings, config.folder)) as suite:
        run, context = _open_or_create_run(folder, suite, config.folder, compute, Activity(), None)
        with run:
            recipe = run.state.recipe
            is_amended = requested_recipe(run, suite) != recipe
    return recipe.sampling.max_tokens, context.suite.settings.sampling.max_tokens, is_amended


@pytest.mark.parametrize(("at_creation", "kept"), [({}, 2048), ({"max_tokens": 256}, 256)])
def test_a_run_keeps_its_limit_when_it_is_resumed_or_evaluated(tmp_path, monkeypatch, at_creation, kept):
    """An earlier release wrote 256 into the recipe, as an explicit 256 does."""
    run_file = write_run(tmp_path, save_tiny_model(tmp_path / "model", max_position_embeddings=8192))
    run_file.write_text(run_file.read_text().replace("max_tokens = 8", ""))
    home = tmp_path / "home"
    assert opened(RunConfig(run_file, sampling=at_creation), home) == (kept, kept, False)
    assert opened(RunConfig(run_file), home) == (kept, kept, False)
    assert opened(RunConfig(run_file, sampling={"max_tokens": 300}), home) == (kept, 300, True)

    def report_limit(suite, *_, **__):
        raise LookupError(suite.settings.sampling.max_tokens)

    monkeypatch.setattr(evaluate_command, "evaluate_tasks", report_limit)
    with pytest.raises(LookupError, match=f"^{kept}$"):
        evaluate(run_file, home)

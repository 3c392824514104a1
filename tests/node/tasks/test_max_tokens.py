"""An unset `sampling.max_tokens` is chosen when a run is created, and stays as it is from then on."""

from contextlib import closing

import pytest

from kit.models import save_tiny_model
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from kit.tasks.episodes import staged
from rollswarm.node import RunConfig, evaluate
from rollswarm.node.commands import evaluate as evaluate_command
from rollswarm.node.owner.orders import requested_recipe
from rollswarm.node.recipe import Sampling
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


def unset_run_file(folder):
    model = save_tiny_model(folder / "model", max_position_embeddings=8192)
    training = {"steps": 1, "groups_per_step": 1}
    run_file = write_run(folder, model, training=training, sampling={"group_size": 2}, eval={"tasks": 2})
    run_file.write_text(run_file.read_text().replace("max_tokens = 8", ""))
    return run_file


@pytest.mark.parametrize(("at_creation", "kept"), [("", 2048), ("max_tokens = 256", 256)])
def test_a_run_keeps_its_limit_when_it_is_amended_or_evaluated(tmp_path, monkeypatch, at_creation, kept):
    """An earlier release wrote 256 into the recipe, as an explicit 256 does."""
    run_file = unset_run_file(tmp_path)
    first_file = run_file.with_name("first.toml")
    first_file.write_text(run_file.read_text().replace("[sampling]", f"[sampling]\n{at_creation}"))
    run = ReferenceTrainer(first_file, tmp_path / "home").run
    assert run.state.recipe.sampling.max_tokens == kept

    def requested(**sampling):
        with closing(TaskSuite.load(RunConfig(run_file, sampling=sampling).settings, tmp_path)) as suite:
            return requested_recipe(run, suite)

    assert requested() == run.state.recipe
    assert requested(max_tokens=300).sampling.max_tokens == 300

    def report_limit(suite, *_, **__):
        raise LookupError(suite.settings.sampling.max_tokens)

    monkeypatch.setattr(evaluate_command, "evaluate_tasks", report_limit)
    with pytest.raises(LookupError, match=f"^{kept}$"):
        evaluate(run_file, tmp_path / "home")


@pytest.mark.slow
def test_a_trainer_creates_a_run_with_the_chosen_limit_and_resumes_it_unchanged(nodes, tmp_path):
    run_file, home = unset_run_file(tmp_path), tmp_path / "home"
    nodes.train(run_file, home, workers=1).ends()
    run_file.write_text(run_file.read_text().replace("steps = 1", "steps = 2"))
    output = nodes.train(run_file, home, workers=1).ends()
    assert [line for line in output.splitlines() if "Amending" in line] == ["Amending training.steps: 1 → 2"]
    with Folder(home).current_run() as run:
        assert (run.state.step, run.state.recipe.sampling.max_tokens) == (2, 2048)

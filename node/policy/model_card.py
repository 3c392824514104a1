"""The model card (README.md) of an export.

A run's names and settings may be untrusted, so each is quoted in such a way that it cannot inject Markdown,
YAML or Python.
"""

import json
import re
from pathlib import PurePosixPath

from ..recipe import Recipe
from ..run.evals import HeldOutScore, held_out_scores, trained_at
from ..run.folder import Run
from ..run.manifest import ModelInfo

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)

_LOAD_MODEL = """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained({location})"""
_LOAD_ADAPTER = """from peft import PeftModel
from transformers import AutoModelForCausalLM

{loading}
model = PeftModel.from_pretrained(base, {location})"""
_LOAD_BASE = """# The run trained on the base model's values rounded to bfloat16, and computed in float32.
base = AutoModelForCausalLM.from_pretrained({base}, dtype="bfloat16").float()"""
_LOAD_FINE_TUNED_BASE = """# The base is a light fine-tune, which bfloat16 would round away.
base = AutoModelForCausalLM.from_pretrained({base}, dtype="float32")"""


def hub_id(model: ModelInfo) -> str | None:
    """Return the base model's hub id, or None if it was a folder, which means nothing on another machine."""
    return model.name if not model.is_local and _HUB_ID.fullmatch(model.name) else None


def base_commit(model: ModelInfo) -> str | None:
    """Return the commit on the hub that the base model was read from, if the manifest has it."""
    return model.hub_commit if hub_id(model) else None


def model_card(run: Run, step: int, *, adapter: bool, repo_id: str | None = None) -> str:
    """Render the model card of version `step`.

    `adapter` says that the export is the adapter alone, and `repo_id` where on the hub it goes.
    """
    model = run.manifest.model
    base_id = hub_id(model)
    trained_step = trained_at(run, step)
    commit = run.ledger.commit_of(trained_step) if run.state.step >= 0 else None
    recipe = run.ledger.recipe_at(commit.height) if commit else run.manifest.recipe
    base_name = _inline_code(_last_part(model.name))
    initial_adapter = model.adapter.init if model.adapter else None
    facts = {
        "Base model": _inline_code(base_id) if base_id else f"{base_name}, a folder of the owner's",
        "Base revision": _describe_revision(model),
        "Started from the adapter": _inline_code(initial_adapter.name) if initial_adapter else None,
        "Step": step if trained_step == step else f"{step}, a rollback to the weights of step {trained_step}",
        "Run name": _inline_code(run.state.recipe.name) if run.state.recipe.name else None,
        "Run id": _inline_code(run.id.hex()),
        "Policy hash": _inline_code((commit or model).policy_hash.hex()),
        "Tasks": _inline_code(_last_part(recipe.tasks.name)),
        "Rewards": ", ".join(_inline_code(_last_part(reward.name)) for reward in recipe.rewards) or None,
        "Loss function": _inline_code(_last_part(recipe.loss_function.name))
        if recipe.loss_function
        else None,
        "Held-out score": _held_out_summary(run, trained_step),
        "Contributing workers": _count_workers(run, trained_step),
    }
    if not model.adapter:
        kind = "A model"
    elif adapter:
        kind = "A LoRA adapter"
    else:
        kind = "A model with its LoRA adapter merged in"
    paragraphs = [
        _front_matter(model, adapter),
        f"# {base_name} after step {step}",
        f"{kind}, trained by reinforcement learning on a rollswarm swarm.",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value is not None),
        f"## Use\n\n```python\n{_usage(model, adapter, repo_id)}\n```",
        f"## Settings at this step\n\n```toml\n{_settings_toml(model, recipe)}\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_revision(model: ModelInfo) -> str | None:
    """Name the base model's commit, after the branch or tag that stood for it when the run was created."""
    commit = base_commit(model)
    if commit is None:
        return None
    if model.revision is None or model.revision == commit:
        return _inline_code(commit)
    return f"{_inline_code(model.revision)}, at commit {_inline_code(commit)}"


def _front_matter(model: ModelInfo, adapter: bool) -> str:
    """Render the YAML metadata that the hub reads."""
    metadata: dict[str, object] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    if base_id := hub_id(model):
        metadata["base_model"] = base_id
        metadata["base_model_relation"] = "adapter" if adapter else "finetune"
    tags = ["rollswarm", "reinforcement-learning"]
    if model.adapter:
        tags.append("lora")
    metadata["tags"] = tags
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    return f"---\n{lines}---"


def _usage(model: ModelInfo, adapter: bool, repo_id: str | None) -> str:
    """Render the Python that loads the export."""
    location = json.dumps(repo_id) if repo_id else "THIS_FOLDER"
    if not adapter:
        return _LOAD_MODEL.format(location=location)
    base_id = hub_id(model)
    template = _LOAD_FINE_TUNED_BASE if model.is_rounded_stochastically else _LOAD_BASE
    base = json.dumps(base_id) if base_id else "BASE_FOLDER"
    if commit := base_commit(model):
        base += f', revision="{commit}"'
    loading = template.format(base=base)
    return _LOAD_ADAPTER.format(loading=loading, location=location)


def _held_out_summary(run: Run, step: int) -> str:
    """Describe the held-out score at `step`, beside that of step 0 if the two can be compared."""
    scores = {score.step: score for score in held_out_scores(run)}
    score = scores.get(step)
    baseline = scores.get(0)
    if score is None:
        return "not measured at this step"
    text = _format_score(score)
    if baseline is None or step == 0:
        return text
    adapter = run.manifest.model.adapter
    start = "the starting adapter" if adapter and adapter.init else "the base model"
    if score.series != baseline.series:
        return f"{text}; {start} was scored before an amendment or an upgrade, and does not compare"
    return f"{text}, against {_format_score(baseline)} for {start}"


def _format_score(score: HeldOutScore) -> str:
    unscored = f" ({score.unscored} tasks got no score, and count as {score.floor:g})"
    return f"{score.reward:.3f}{unscored if score.unscored else ''}"


def _count_workers(run: Run, step: int) -> int:
    """Count the peers that had work accepted up to `step`."""
    workers = {
        contribution.peer
        for commit in run.ledger.commits()
        if commit.step <= step
        for contribution in commit.contributions
        if contribution.accepted
    }
    return len(workers)


def _settings_toml(model: ModelInfo, recipe: Recipe) -> str:
    """Render the run's settings as TOML. No value has a line of its own, so none can close the code fence."""
    tables = recipe.model_dump(include={"sampling", "training", "loss", "verification"}, exclude_none=True)
    for name in ("episodes", "curriculum"):  # Most runs have no use for these.
        if changed := getattr(recipe, name).model_dump(exclude_defaults=True):
            tables[name] = changed
    if model.adapter:
        tables["lora"] = model.adapter.lora.model_dump()
    return "\n\n".join(
        "\n".join([f"[{name}]", *(f"{key} = {_toml_value(value)}" for key, value in values.items())])
        for name, values in tables.items()
    )


def _toml_value(value: object) -> str:
    """Render a value as one line of JSON, but with TOML's escapes, since TOML takes no surrogate pairs."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _last_part(name: str) -> str:
    return PurePosixPath(name).name


def _inline_code(text: str) -> str:
    """Quote untrusted text as a Markdown code span that it cannot break out of."""
    printable = "".join(char if char.isprintable() else " " for char in text.replace("`", "'"))
    return f"`{printable.strip() or '?'}`"

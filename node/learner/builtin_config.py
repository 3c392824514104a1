"""A share run's built-in tasks and rewards, carried in its manifest so that a learner needs no run file.

Only built-in ones travel this way, since a learner takes no code or data from the network.
"""

import json
import re

import tomlkit

from ..config.settings import Settings, parse_settings
from ..errors import NodeError
from ..run.manifest import MAX_BUILTIN_CONFIG, Manifest
from ..tasks.rewards.protocol import MODEL_REWARDS

NEEDS_FILES = (
    "This run's tasks or rewards are files, and a learner takes no code or data from the network. "
    "Get them from the run's owner, read them, and name your copy with --run RUN.toml."
)


def encode_builtin_config(settings: Settings) -> str | None:
    """Encode the tasks and rewards as JSON for the manifest. None unless they are built in and fit."""
    text = settings.model_dump_json(include={"tasks", "rewards"}, exclude_defaults=True)
    return text if _is_built_in(settings) and len(text) <= MAX_BUILTIN_CONFIG else None


def settings_from_manifest(manifest: Manifest, model: str) -> Settings:
    """Build the settings that train `model` as the run's creator trains its own.

    The settings that protect a learner, such as `share.accept`, always keep their defaults.
    """
    recipe = manifest.recipe
    adapter = manifest.model.adapter
    if manifest.syllabus is None or recipe.loss_function or recipe.share is None:
        raise NodeError(NEEDS_FILES)
    try:
        config = json.loads(manifest.syllabus)
        tables = {"tasks": config["tasks"], "rewards": config["rewards"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise NodeError("The run's manifest does not say what its tasks and rewards are.") from None
    shared_groups, _ = recipe.share.quota(recipe.training)
    tables |= recipe.model_dump(include={"sampling", "training", "eval", "loss"}, exclude_none=True)
    tables |= {
        "mode": "share",
        "model": {"name": model},
        "lora": None if adapter is None else adapter.lora.model_dump(exclude={"targets"}),
        "share": {"groups": min(shared_groups, recipe.training.groups_per_step // 2)},
    }
    settings = parse_settings(tables, "The run's manifest")
    if not _is_built_in(settings):
        raise NodeError(NEEDS_FILES)
    return settings


def as_run_file(settings: Settings) -> str:
    """Write the settings as the text of a run file, for a learner that joined without one."""
    tables = json.loads(settings.model_dump_json(exclude_defaults=True))
    if settings.lora is not None:  # An adapter has another default.
        tables.setdefault("training", {})["learning_rate"] = settings.training.learning_rate
    return f"# This learner's settings. To change them, edit it and join with --run.\n{tomlkit.dumps(tables)}"


def _is_built_in(settings: Settings) -> bool:
    """Return whether the tasks and rewards name no file. A generator's option that is text could name one."""
    tasks = settings.tasks
    sources = [source for source in (tasks.source, tasks.held_out) if source is not None]
    return (
        bool(sources)
        and all(re.fullmatch(r"builtin:arithmetic|gym:\w+", source) for source in sources)
        and all(isinstance(option, int | float) for option in tasks.options.values())
        and all(re.fullmatch(r"builtin:\w+", reward.use) for reward in settings.rewards)
        # A stranger's manifest must not make a learner load a model, or send a key to a server.
        and not any(reward.use in MODEL_REWARDS for reward in settings.rewards)
    )

"""Exporting a version of the policy as a standard transformers model or peft adapter."""

import json
import secrets
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import GenerationConfig

from ...swarm.broadcast.store import MissingShard
from ..errors import NodeError
from ..run.evals import resolve_step
from ..run.folder import Folder, Run
from ..run.manifest import ModelInfo
from . import adapter as lora
from .hub_upload import HubRepo, Upload
from .loading import build_policy, quiet_libraries
from .model import Policy
from .model_card import base_commit, hub_id, model_card
from .tokenizer import unpack_tokenizer
from .versions import Versions


def export(home: Path, out: Path, step: int | Literal["best"] | None = None, *, adapter: bool = False) -> int:
    """Write version `step`, the last by default, to the new folder `out`, and return its number.

    A LoRA run's adapter is merged into the model, unless `adapter` asks for it alone.
    """
    _require_new_folder(out)
    with Folder(home).current_run() as run:
        version = _choose_version(run, step, adapter)
        _write_atomically(run, version, out, adapter, repo_id=None)
    return version


def push(
    home: Path,
    out: Path | None,
    repo_name: str,
    step: int | Literal["best"] | None = None,
    *,
    adapter: bool = False,
    public: bool = False,
    on_upload: Callable[[], object] = lambda: None,
) -> tuple[int, Upload]:
    """Export as `export` does, and upload the files to the hub. Returns the version's number too.

    Without `out`, the files are in a temporary folder. Access to the hub is checked before they are written.
    """
    if out is not None:
        _require_new_folder(out)
    with tempfile.TemporaryDirectory(prefix="rollswarm-") as scratch:
        folder = out or Path(scratch, "export")
        with Folder(home).current_run() as run:
            version = _choose_version(run, step, adapter)
            repo = HubRepo.open(repo_name, public=public)
            files = _write_atomically(run, version, folder, adapter, repo.id)
        on_upload()
        try:
            return version, repo.upload(folder, files, f"Upload step {version} with rollswarm")
        except NodeError as error:
            raise NodeError(f"{error} The export is complete in {out}." if out else str(error)) from None


def _require_new_folder(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise NodeError(f"{out} exists and is not an empty folder. Name a new one.")
    if out.exists() and out.samefile("."):  # Replacing it would leave the user's shell in a deleted folder.
        raise NodeError(f"{out} is the working folder, which an export would replace. Name a new one in it.")


def _choose_version(run: Run, step: int | Literal["best"] | None, adapter: bool) -> int:
    if adapter and run.manifest.model.adapter is None:
        raise NodeError(
            "This run has no [lora], so no adapter: it trains the whole model. Leave out --adapter."
        )
    return resolve_step(run, step)


def _write_atomically(run: Run, version: int, out: Path, adapter: bool, repo_id: str | None) -> list[str]:
    """Write beside `out` and then rename, so that a failure leaves nothing. Returns the files' names."""
    quiet_libraries()
    out = out.resolve()
    staging = out.with_name(f".{out.name}.{secrets.token_hex(4)}")
    staging.mkdir(parents=True)
    try:
        _write_export(run, version, staging, adapter, repo_id)
        files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        staging.replace(out)
    except MissingShard as error:
        raise NodeError(
            f"This node does not hold all of version {version}: {error}. Export from a trainer's folder; "
            "one with --max-disk keeps only the best version and the recent ones."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return files


def _write_export(run: Run, version: int, folder: Path, adapter: bool, repo_id: str | None) -> None:
    facts = run.manifest.model
    is_merged = facts.adapter is not None and not adapter
    dtype = torch.float32 if is_merged else torch.bfloat16
    policy = Versions(build_policy(facts, torch.device("cpu"), dtype), run).checkout_verified(version)
    unpack_tokenizer(run.shards.read(facts.tokenizer), folder)
    if adapter:
        _write_adapter(policy, facts, folder)
    else:
        _write_model(policy, facts, folder)
    _write_generation_settings(policy, facts, folder)
    card = model_card(run, version, adapter=adapter, repo_id=repo_id)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _write_adapter(policy: Policy, facts: ModelInfo, folder: Path) -> None:
    model: Any = policy.model
    model.peft_config["default"].revision = base_commit(facts)  # A branch or a tag may move.
    lora.save(model, hub_id(facts), folder)


def _write_model(policy: Policy, facts: ModelInfo, folder: Path) -> None:
    model = policy.model
    if policy.has_adapter:
        lora.merge(model)
    model.generation_config = GenerationConfig()  # transformers loads many that it refuses to save.
    # A fully trained model is exact in bfloat16. A merged adapter needs float32, or most of it rounds away.
    model.to(policy.precision).save_pretrained(folder)  # pyright: ignore[reportArgumentType]
    model.config.dtype = torch.float32  # The dtype that the run computed in.
    model.config.save_pretrained(folder)


def _write_generation_settings(policy: Policy, facts: ModelInfo, folder: Path) -> None:
    """Write generation_config.json: the base model's settings, with the run's stop tokens.

    The settings come from the manifest, which may be untrusted, so only those that transformers knows stay.
    """
    try:
        from_manifest = dict(json.loads(facts.generation))
    except (ValueError, TypeError, RecursionError):
        raise NodeError("The run's manifest has generation settings that are not a JSON object.") from None
    settings = GenerationConfig.from_model_config(policy.model.config).to_diff_dict() | from_manifest
    known = GenerationConfig().to_dict()
    settings = {name: value for name, value in settings.items() if name in known and not name.startswith("_")}
    settings["eos_token_id"] = list(facts.stop_ids) or None
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

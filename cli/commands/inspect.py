"""The commands that read a run or measure its model, and change nothing in it."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ...node.config.paths import locate
from ..options import Device, Json, ReaderKey, RunFile, StepChoice, Steps, Target, Threads, parse_step
from ..terminal.output import print_json

_EXIT_INCOMPLETE = 3
"""The exit status of an audit that could not check everything that is available."""


def status(target: Target, as_json: Json = False, key: ReaderKey = None) -> None:
    """Show a run's progress, and what each peer contributed.

    It prints the last step with its reward and policy hash, and each peer's groups: accepted (trained on),
    rejected (the proof failed) or discarded (as when late). With episodes, these count leases. A node's
    folder can be read whether or not the node is running. docs/reference/outputs.md describes the JSON.
    """
    from ...node.commands.status import load_key, parse_target, read_status
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen

    with Screen(quiet=True) as screen:
        reading = read_status(parse_target(target), load_key(key), screen.activity)
        run_status = run_until_signalled(reading)
        screen.activity.status = run_status
    if as_json:
        print_json(dataclasses.asdict(run_status))
    else:
        screen.show_status()


def audit(
    target: Target,
    steps: Annotated[
        str,
        typer.Option(
            metavar="LIST", help="The steps whose rollouts to verify: all, none, or a list such as 1,5-8."
        ),
    ] = "all",
    as_json: Json = False,
    key: ReaderKey = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Verify a run's ledger, weights, rollouts and bans.

    It checks every commit's signatures, rebuilds every policy version to its hash, and verifies the
    workers' proofs and the evidence for each ban again. Data that was pruned, or that no peer has, is listed
    as unchecked.

    The exit status is 1 if anything was altered. Otherwise it is 3 if the audit is incomplete, as when peers
    were out of reach, and 0 if it passed.
    """
    from ...node.commands.status import load_key, parse_target
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen
    from ..terminal.summaries import audit_summary

    chosen_steps = _parse_steps(steps)
    folder_or_invite = parse_target(target)
    identity = load_key(key)
    with Screen(quiet=True) as screen:
        from ...node.commands.audit import audit
        from ...node.policy.compute import Compute

        compute = Compute(device, threads)
        result = run_until_signalled(
            audit(folder_or_invite, identity, chosen_steps, compute, screen.activity)
        )
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        screen.console.print(audit_summary(result), soft_wrap=True)
    if result.altered:
        raise typer.Exit(1)
    raise typer.Exit(_EXIT_INCOMPLETE if result.incomplete else 0)


def calibrate(
    run_file: RunFile,
    home: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="A node's folder. Measure its last version instead of the base model.",
        ),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Measure the tolerances for verifying workers' proofs.

    Honest machines compute slightly different logits, so a proof is checked within a tolerance. This measures
    the differences on this device, and prints a `[verification]` table to paste into the run file. A new run
    does the same on the trainer's device, so use this if your workers have another kind.
    """
    from ...node.config.settings import read_settings
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen
    from ..terminal.summaries import calibration_summary

    settings = read_settings(run_file)
    with Screen(quiet=True) as screen:
        from ...node.policy.compute import Compute
        from ...node.training.context import measure_for_calibration

        compute = Compute(device, threads)
        folder = None if home is None else locate(home)
        evidence = run_until_signalled(
            measure_for_calibration(settings, run_file.parent, folder, compute, screen.activity)
        )
    print(calibration_summary(evidence, settings.verification.numerics, str(compute.device)))


def export(
    home: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The node's folder that holds the weights. The node may be running."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Argument(
            metavar="OUT", help="The folder to write. It must be new or empty. With --push it is optional."
        ),
    ] = None,
    step: StepChoice = None,
    adapter: Annotated[
        bool,
        typer.Option(
            "--adapter", help="For a LoRA run, write the peft adapter alone instead of the merged model."
        ),
    ] = False,
    repo: Annotated[
        str | None,
        typer.Option(
            "--push",
            metavar="REPO",
            help=(
                "Upload it to this private repository on the Hugging Face Hub, which is created if it is "
                "missing. The token is that of `hf auth login` or HF_TOKEN."
            ),
        ),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="With --push, upload to a public repository instead.")
    ] = False,
) -> None:
    """Save a trained model as a folder for `from_pretrained`, or upload it to the Hub.

    The folder holds the weights, the tokenizer and a model card. The weights are rebuilt from the node's
    patches, and checked against their hash in the ledger. For a run's rollouts, see `rollswarm rollouts`.
    """
    from ..terminal.screen import Screen

    requested_step = parse_step(step)
    if out is None and repo is None:
        raise typer.BadParameter("name a folder to write, or add --push REPO", param_hint="OUT")
    if public and repo is None:
        raise typer.BadParameter("it means nothing without --push REPO", param_hint="--public")
    folder = None if out is None else locate(out)
    with Screen() as screen:
        from ...node.policy.export import export, push

        activity = screen.activity
        activity.doing("rebuilding and writing the model")
        if repo is None:
            assert folder is not None
            written_step = export(locate(home), folder, requested_step, adapter=adapter)
            activity.note(f"Wrote step {written_step} to {out}.")
            return
        written_step, upload = push(
            locate(home),
            folder,
            repo,
            requested_step,
            adapter=adapter,
            public=public,
            on_upload=lambda: activity.doing(f"uploading the model to {repo}"),
        )
        if out is not None:
            activity.note(f"Wrote step {written_step} to {out}.")
        activity.note(
            f"Uploaded step {written_step} to {upload.url}, which is {'public' if public else 'private'}."
        )
        if upload.removed:
            activity.note(f"Removed earlier files, which its history keeps: {', '.join(upload.removed)}.")


def rollouts(
    target: Target,
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="The new file to write, ending in .jsonl or .parquet.")
    ],
    steps: Annotated[
        str, typer.Option(metavar="LIST", help="The steps to write: all, or a list such as 1,5-8.")
    ] = "all",
    key: ReaderKey = None,
) -> None:
    """Save a run's rollouts, with their rewards, as JSONL or Parquet.

    Each row is one rollout, with its step, worker, prompt, completion, rewards and advantage.
    docs/reference/outputs.md describes the columns. Steps whose rollouts have been pruned, or are not held,
    are named in a warning. The node may be running.
    """
    from ...node.commands.status import load_key, parse_target
    from ...node.lifecycle import run_until_signalled
    from ...node.report.table_file import check_table_path
    from ..terminal.screen import Screen

    chosen_steps = _parse_steps(steps)
    folder_or_invite = parse_target(target)
    identity = load_key(key)
    path = locate(out)
    check_table_path(path)
    with Screen() as screen:
        from ...node.commands.export_rollouts import describe_steps, export_rollouts

        activity = screen.activity
        result = run_until_signalled(
            export_rollouts(folder_or_invite, identity, path, chosen_steps, activity)
        )
        activity.note(f"Wrote {result.rows:,} rollouts of {describe_steps(result.steps)} to {out}.")
        for warning in result.warnings:
            activity.warn(warning)


def _parse_steps(text: str) -> Steps | None:
    """Parse the value of --steps. None means all."""
    try:
        return None if text == "all" else Steps.parse(text)
    except ValueError:
        raise typer.BadParameter(
            "expected all, none, or steps and ranges, as in 1,5-8", param_hint="--steps"
        ) from None

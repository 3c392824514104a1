"""The commands with which a run's owner writes a run file, tries it, and evaluates the result."""

import dataclasses
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from ...node.config.paths import locate
from ..options import Device, Json, RunFile, StepChoice, Threads, parse_step
from ..terminal.output import print_json


def init(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The folder to write the files to. It is created if it is missing."
        ),
    ],
) -> None:
    """Write a starter run file, reward function and tasks.

    The three files, run.toml, rewards.py and tasks.jsonl, train a small model on arithmetic as they are. Edit
    them to make the run your own: docs/reference/config.md lists every setting. Nothing is overwritten.
    """
    from ...node.commands.init import write_starter
    from ...node.report.format import printable

    files = write_starter(locate(folder))
    run_file = printable(shlex.quote(str(files[0])))
    home = printable(shlex.quote(str(files[0].with_name("run"))))
    print(printable(f"Wrote {', '.join(file.name for file in files)} in {folder}. Next:"))
    print(f"rollswarm check {run_file}\nrollswarm train {run_file} --dir {home}")


def estimate(
    run_file: RunFile,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65_535,
            metavar="N",
            help="The length of the longest prompts. For episodes, that of all but the last reply. "
            "Default: 512.",
        ),
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Estimate the memory, disk and traffic that each role needs.

    It reads the run file and the model's config, and downloads no weights. It also says whether the run fits
    this machine, and if not, what would.
    """
    from ...node.config.run_config import RunConfig

    config = RunConfig(run_file)
    from ...node.commands.estimate import estimate_run
    from ...node.policy.compute import choose_device

    _print_report(estimate_run(config.settings, config.folder, choose_device(device), prompt_tokens), as_json)


def check(
    run_file: RunFile,
    groups: Annotated[
        int,
        typer.Option(
            min=1, max=256, metavar="N", help="How many tasks to sample a group of completions for."
        ),
    ] = 4,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Do a dry run of a run file, on this machine alone.

    It validates every task, samples and scores a few groups with the base model, and tries a custom loss. It
    shows the prompts, the completions with their rewards, the share of zero-variance groups and of truncated
    completions, and the memory and disk that a worker needs. It opens no port and keeps nothing.

    The exit status is 1 if it found a problem.
    """
    from ...node.config.run_config import RunConfig
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen

    config = RunConfig(run_file)
    with Screen(quiet=True) as screen, redirect_stdout(sys.stderr):  # The owner's code may print.
        from ...node.commands.check import dry_run
        from ...node.policy.compute import Compute

        compute = Compute(device, threads)
        result = run_until_signalled(compute(dry_run, config, groups, compute.device, screen.activity))
    _print_report(result, as_json)
    raise typer.Exit(1 if result.problems else 0)


def evaluate(
    run_file: RunFile,
    home: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="The node's folder that holds the weights. Without it, only the base model is scored.",
        ),
    ] = None,
    step: StepChoice = None,
    samples: Annotated[
        int,
        typer.Option(
            "--samples",
            "-k",
            min=1,
            max=256,
            metavar="K",
            help="Completions to sample for each task: the k of pass@k.",
        ),
    ] = 4,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="REWARD",
            help="The least reward that counts as a pass. Default: the highest possible reward, if every "
            "reward function runs from 0 to 1.",
        ),
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Evaluate a trained model against the base model.

    Both are sampled on the held-out tasks, with the same sampling seeds. It prints pass@1, pass@k, the mean
    reward and the change in each, with 95% confidence intervals. The run file gives the tasks, rewards and
    sampling settings, and --dir the weights, so another run file scores the same weights on other tasks.
    """
    from ...node.config.run_config import RunConfig
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen

    if locate(run_file).is_dir():
        raise typer.BadParameter(
            "name the run file, for its tasks and rewards, and give the folder as --dir",
            param_hint="RUN.toml",
        )
    config = RunConfig(run_file)
    requested_step = parse_step(step)
    with Screen(quiet=True) as screen, redirect_stdout(sys.stderr):  # The owner's code may print.
        from ...node.commands.evaluate import Evaluator
        from ...node.policy.compute import Compute

        compute = Compute(device, threads)
        evaluator = Evaluator(samples, threshold, compute.device, screen.activity)
        folder = None if home is None else locate(home)
        comparison = run_until_signalled(compute(evaluator.compare, config, folder, requested_step))
    _print_report(comparison, as_json)


def _print_report(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        print(report)

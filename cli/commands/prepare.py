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
    tasks: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="A benchmark to score whole: a file, or any other source, such as hf:NAME. The run file "
            "then needs no source. Default: the held-out tasks.",
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score only the first N tasks.")] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Another run's folder, to compare with in place of the base model."),
    ] = None,
    against_step: Annotated[
        str | None,
        typer.Option(
            metavar="N|best",
            help="The step to compare with. Default: the last step of --against, or else the base model.",
        ),
    ] = None,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Take the likeliest token each time, in place of sampling.")
    ] = False,
    samples: Annotated[
        int | None,
        typer.Option(
            "--samples",
            "-k",
            min=1,
            max=256,
            metavar="K",
            help="Completions to sample for each task: the k of pass@k. Default: 4, or 1 with --greedy.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="REWARD",
            help="The least reward that counts as a pass. Default: the highest possible reward, if every "
            "reward function runs from 0 to 1.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A new .jsonl or .parquet file for every completion, with its task and rewards.",
        ),
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Evaluate a trained model against the base model, another step or another run.

    Both are scored on the held-out tasks, or on all of --tasks, with the same sampling seeds. It prints
    pass@1, pass@k, the mean reward and the paired change in each, with 95% confidence intervals. The run file
    gives the prompt's form, the rewards and the sampling settings, and --dir the weights.
    """
    from ...node.config.benchmark import evaluation_config
    from ...node.lifecycle import run_until_signalled
    from ..terminal.screen import Screen

    if locate(run_file).is_dir():
        raise typer.BadParameter(
            "name the run file, for its tasks and rewards, and give the folder as --dir",
            param_hint="RUN.toml",
        )
    config = evaluation_config(run_file, tasks)
    requested_step = parse_step(step)
    other_step = parse_step(against_step, "--against-step")
    with Screen(quiet=True) as screen, redirect_stdout(sys.stderr):  # The owner's code may print.
        from ...node.commands.evaluate import Evaluator, VersionChoice
        from ...node.policy.compute import Compute

        compute = Compute(device, threads)
        evaluator = Evaluator(
            device=compute.device,
            activity=screen.activity,
            config=config,
            limit=limit,
            samples=samples,
            greedy=greedy,
            threshold=threshold,
            output=output and locate(output),
        )
        chosen = VersionChoice(home and locate(home), requested_step)
        other = VersionChoice(against and locate(against), other_step)
        comparison = run_until_signalled(compute(evaluator.compare, chosen, other))
    _print_report(comparison, as_json)


def _print_report(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        print(report)

"""The commands that run a node, and those that prepare a machine to be one."""

import dataclasses
import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...node.config.paths import locate
from ...node.lifecycle import keep_freed_memory
from ..options import (
    DEFAULT_HOME,
    Accept,
    Announce,
    DashboardPort,
    Device,
    Engine,
    EngineName,
    Home,
    JoiningRole,
    Json,
    Listen,
    LogFormat,
    Logs,
    MaxDisk,
    MaxGpuMemory,
    MaxMemory,
    MaxUpload,
    Mode,
    Name,
    Peer,
    ReaderKey,
    RunFile,
    TensorBoard,
    TensorParallel,
    Threads,
    Upnp,
    Wandb,
    WithDashboard,
    node_options,
)
from ..terminal.output import print_json


def demo(
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to train.")] = 14,
    home: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="Keep the run in this folder, to resume or export it. Default: a temporary folder.",
        ),
    ] = None,
    mode: Annotated[
        Mode,
        typer.Option(
            help="joint trains one model. share trains two separate models that share their rollouts."
        ),
    ] = Mode.JOINT,
    device: Device = "auto",
) -> None:
    """Train a small model with a whole swarm on this machine.

    It trains SmolLM2-135M-Instruct on arithmetic, with one trainer, two honest workers and a cheating one
    that gets caught. It needs no GPU, and uses the CPU if the GPU is too small. It serves the dashboard while
    it runs, and ends with the held-out score before and after training.
    """
    from ...node.peer.options import Options
    from ..runtime import attach_dashboard
    from ..terminal.screen import Screen
    from ..terminal.summaries import joint_demo_summary, share_demo_summary

    keep_freed_memory()
    demo_folder = nullcontext(home) if home else tempfile.TemporaryDirectory(prefix="rollswarm-demo-")
    with (
        demo_folder as folder,
        Screen() as screen,
        attach_dashboard(Options(device=device), screen.activity, keeps_folder=bool(home)) as (
            options,
            run_node,
        ),
    ):
        from ...node.commands.demo import run_joint_demo, run_share_demo

        if mode is Mode.SHARE:
            results = run_node(run_share_demo(locate(folder), steps, options, screen.activity))
            summary = share_demo_summary(results, home)
        else:
            result = run_node(run_joint_demo(locate(folder), steps, options, screen.activity))
            summary = joint_demo_summary(result, screen.activity, home)
    screen.console.print(summary)


def train(
    run_file: RunFile,
    home: Annotated[
        Path,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="The folder for the run's keys, ledger, checkpoints and metrics. Use one for each run.",
        ),
    ],
    workers: Annotated[
        int,
        typer.Option(
            min=0,
            max=64,
            metavar="N",
            help="How many workers to start on this machine. A share run starts none.",
        ),
    ] = 1,
    listen: Listen = None,
    announce: Announce = None,
    peer: Peer = None,
    device: Device = "auto",
    engine: Engine = EngineName.AUTO,
    tensor_parallel: TensorParallel = 1,
    threads: Threads = None,
    upnp: Upnp = False,
    max_memory: MaxMemory = None,
    max_gpu_memory: MaxGpuMemory = None,
    max_disk: MaxDisk = None,
    max_upload: MaxUpload = None,
    name: Name = None,
    tensorboard: TensorBoard = None,
    wandb: Wandb = None,
    log_format: Logs = LogFormat.TEXT,
    dashboard: WithDashboard = False,
    dashboard_port: DashboardPort = None,
) -> None:
    """Start or resume a training run, as its owner.

    This node is the run's first trainer: it verifies and scores the rollouts that workers generate, and takes
    the optimizer steps. It starts local workers, and prints an invite with which other machines can join. To
    let them reach it, pass a port, as in --listen 4001.

    After a stop or a crash, the same command resumes from the last committed step. If the run file, the tasks
    or the rewards have been edited, it amends the run to them, and the invite stays the same.

    Under torchrun, the trainer is sharded over the ranks with FSDP2. In a share run, where each peer trains
    its own model, this node is the first of those learners. See docs/guides/operating.md and
    docs/guides/scaling.md.
    """
    from ...node.config.settings import read_settings
    from ..runtime import attach_dashboard, export_metrics
    from ..torchrun import enter_as_node, watch_ranks

    limits = {"memory": max_memory, "gpu_memory": max_gpu_memory, "disk": max_disk, "upload": max_upload}
    keep_freed_memory()
    parse_options = partial(
        node_options, listen, announce, peer, device, threads, upnp, engine, tensor_parallel, name, **limits
    )
    with enter_as_node(log_format, parse_options) as (options, activity), ExitStack() as stack:
        settings = read_settings(run_file)
        saved_ns = run_file.stat().st_mtime_ns
        options = stack.enter_context(export_metrics(options, activity, tensorboard, wandb))
        options, run_node = stack.enter_context(
            attach_dashboard(options, activity, dashboard, dashboard_port)
        )

        from ...node.commands.local_workers import WorkerKind
        from ...node.commands.train import train

        kinds = [WorkerKind.HONEST] * workers
        trainer = train(settings, run_file.parent, locate(home), options, activity, kinds, saved_ns=saved_ns)
        run_node(watch_ranks(options, trainer))


def join(
    invite: Annotated[
        str,
        typer.Argument(metavar="INVITE", help="The invite from the run's owner. It starts with rollswarm1-."),
    ],
    home: Home = DEFAULT_HOME,
    role: Annotated[JoiningRole, typer.Option(help="This node's role in the run.")] = JoiningRole.WORKER,
    run_file: Annotated[
        Path | None,
        typer.Option(
            "--run",
            metavar="RUN.toml",
            help="Your copy of the run file, with its tasks and rewards. A trainer needs it, and so does a "
            "learner unless those are built in.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For a learner: the model to train, as a hub id or a folder. Overrides the run file.",
        ),
    ] = None,
    accept: Annotated[
        Accept | None,
        typer.Option(
            help="For a learner: whether to train only on shared groups whose proofs it has verified, or on "
            "any that are signed. Default: `share.accept` of its run file, or else verified."
        ),
    ] = None,
    listen: Listen = None,
    announce: Announce = None,
    peer: Peer = None,
    device: Device = "auto",
    engine: Engine = EngineName.AUTO,
    tensor_parallel: TensorParallel = 1,
    threads: Threads = None,
    upnp: Upnp = False,
    max_memory: MaxMemory = None,
    max_gpu_memory: MaxGpuMemory = None,
    max_disk: MaxDisk = None,
    max_upload: MaxUpload = None,
    name: Name = None,
    tensorboard: TensorBoard = None,
    wandb: Wandb = None,
    log_format: Logs = LogFormat.TEXT,
    dashboard: WithDashboard = False,
    dashboard_port: DashboardPort = None,
) -> None:
    """Contribute this machine to a run, until the run ends.

    A worker, the default role, downloads the model and generates rollouts. It runs none of the owner's code,
    and needs no open port. The run's peers see its IP address. Ctrl-C leaves the run, and the same command
    rejoins it. See docs/guides/volunteering.md.

    A trainer shares the work of verifying rollouts and computing gradients. It needs --run, and the owner
    must `admit` it. See docs/guides/scaling.md.

    A learner joins a share run, in which each peer trains its own model and shares its rollouts. It needs
    --model or --run. See docs/guides/sharing.md.

    A relay holds no model. It runs on a public machine, and carries traffic for peers behind routers.
    """
    from ...node.config.settings import read_settings
    from ...node.run.invite import Invite
    from ..runtime import attach_dashboard, export_metrics
    from ..torchrun import enter_as_node, watch_ranks

    _check_flags_fit_role(role, run_file, model, accept, engine, tensor_parallel)
    limits = {"memory": max_memory, "gpu_memory": max_gpu_memory, "disk": max_disk, "upload": max_upload}
    if role in (JoiningRole.TRAINER, JoiningRole.LEARNER):
        keep_freed_memory()
    parse_options = partial(
        node_options, listen, announce, peer, device, threads, upnp, engine, tensor_parallel, name, **limits
    )
    unsupported_role = None if role is JoiningRole.TRAINER else f"A {role.value}"
    with (
        enter_as_node(log_format, parse_options, unsupported_role) as (options, activity),
        ExitStack() as stack,
    ):
        parsed_invite = Invite.parse(invite)
        settings = None if run_file is None else read_settings(run_file)
        options = stack.enter_context(export_metrics(options, activity, tensorboard, wandb))
        options, run_node = stack.enter_context(
            attach_dashboard(options, activity, dashboard, dashboard_port)
        )

        if role is JoiningRole.RELAY:
            from ...node.commands.join_relay import join_as_relay

            run_node(join_as_relay(parsed_invite, locate(home), options, activity))
        elif role is JoiningRole.LEARNER:
            from ...node.commands.join_learner import join_as_learner

            if model and locate(model).is_dir():
                # --model is relative to the working folder, but the learner resolves it from the run file's.
                model = str(locate(model).absolute())
            learner = join_as_learner(
                parsed_invite,
                model=model,
                settings=settings,
                config_folder=run_file.parent if run_file else Path(),
                accept=accept.value if accept else None,
                home=locate(home),
                options=options,
                activity=activity,
            )
            run_node(learner)
        elif run_file is None or settings is None:
            from ...node.commands.join_worker import join_as_worker

            run_node(join_as_worker(parsed_invite, locate(home), options, activity))
        else:
            from ...node.commands.join_trainer import join_as_trainer

            trainer = join_as_trainer(
                parsed_invite, settings, run_file.parent, locate(home), options, activity
            )
            run_node(watch_ranks(options, trainer))


def _check_flags_fit_role(
    role: JoiningRole,
    run_file: Path | None,
    model: str | None,
    accept: Accept | None,
    engine: EngineName,
    tensor_parallel: int,
) -> None:
    """Raise BadParameter if `join` lacks a flag that the role needs, or has one that it cannot use."""
    if role is JoiningRole.LEARNER:
        if not (model or run_file):
            raise typer.BadParameter("a learner needs a model of its own", param_hint="--model")
    elif model or accept:
        raise typer.BadParameter("it is for --role learner", param_hint="--model or --accept")
    elif (role is JoiningRole.TRAINER) != (run_file is not None):
        raise typer.BadParameter(
            "a trainer needs it, for the tasks and rewards; a worker or relay does not", param_hint="--run"
        )
    if role is not JoiningRole.WORKER and (
        engine in (EngineName.VLLM, EngineName.MLX) or tensor_parallel > 1
    ):
        raise typer.BadParameter("only a worker runs vLLM or MLX", param_hint="--engine or --tensor-parallel")


def doctor(
    invite: Annotated[
        str | None,
        typer.Argument(
            metavar="INVITE",
            help="The invite of a run to test against. Without it, only this machine is tested.",
        ),
    ] = None,
    home: Home = DEFAULT_HOME,
    as_json: Json = False,
    key: ReaderKey = None,
    listen: Listen = None,
    announce: Announce = None,
    peer: Peer = None,
    device: Device = "auto",
    engine: Engine = EngineName.AUTO,
    tensor_parallel: TensorParallel = 1,
    threads: Threads = None,
    upnp: Upnp = False,
    max_memory: MaxMemory = None,
    max_gpu_memory: MaxGpuMemory = None,
    max_disk: MaxDisk = None,
    max_upload: MaxUpload = None,
) -> None:
    """Test whether this machine can join a run.

    It tests the device, the inference engine, the disk and the network daemon. Given an invite, it shows the
    run's name and description, and also tests whether a trainer answers, whether the run is paused, whether
    it fits this machine, whether peers can dial this machine, and its clock. It downloads no weights and
    changes nothing in the node's folder. Give it the flags that you will give to `join`.

    The exit status is 1 if it found a problem.
    """
    from ...node.commands.status import load_key
    from ...node.lifecycle import run_until_signalled
    from ...node.run.invite import Invite
    from ..terminal.screen import Screen
    from ..terminal.summaries import doctor_summary

    limits = {"memory": max_memory, "gpu_memory": max_gpu_memory, "disk": max_disk, "upload": max_upload}
    options = node_options(
        listen, announce, peer, device, threads, upnp, engine, tensor_parallel, name=None, **limits
    )
    parsed_invite = None if invite is None else Invite.parse(invite)
    with Screen(quiet=True) as screen:
        from ...node.commands.doctor import diagnose

        report = run_until_signalled(
            diagnose(parsed_invite, locate(home), load_key(key), options, screen.activity)
        )
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        screen.console.print(doctor_summary(report))
    has_problem = any(diagnosis.verdict == "problem" for diagnosis in report.findings)
    raise typer.Exit(1 if has_problem else 0)


def show_id(home: Home = DEFAULT_HOME) -> None:
    """Print this node's peer id.

    A run's owner needs it in order to `admit` this node. If the node has no key yet, one is created.
    """
    from ...node.run.folder import Folder

    print(Folder(locate(home)).identity().id)

"""The arguments and flags that several commands share, as annotated types for typer, and their parsers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

import typer

if TYPE_CHECKING:
    from ..node.peer.options import Options

DEFAULT_HOME = Path("~/.rollswarm")

_MAX_STEP_DIGITS = 17
"""So that a step's number fits the ledger's 64-bit integers."""


@dataclass(frozen=True)
class Steps:
    """A set of steps, in the form that people write: "1,5-8", or "none"."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the written form. Raises ValueError."""
        if text == "none":
            return cls(())
        parts = [part.partition("-") for part in text.split(",")]
        ranges = tuple(range(int(first), int(last if dash else first) + 1) for first, dash, last in parts)
        if not all(ranges):
            raise ValueError("a range runs backwards")
        return cls(ranges)

    @classmethod
    def of(cls, steps: Iterable[int]) -> Self:
        """Build the set of `steps`, with consecutive ones merged into a range."""
        ranges: list[range] = []
        for step in sorted(set(steps)):
            if ranges and ranges[-1].stop == step:
                ranges[-1] = range(ranges[-1].start, step + 1)
            else:
                ranges.append(range(step, step + 1))
        return cls(tuple(ranges))

    def __contains__(self, step: object) -> bool:
        return any(step in span for span in self.ranges)

    def __str__(self) -> str:
        if not self.ranges:
            return "none"
        return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in self.ranges)


class AdmittedRole(StrEnum):
    """The choices of `admit --role`."""

    WORKER = "worker"
    TRAINER = "trainer"


class JoiningRole(StrEnum):
    """The choices of `join --role`."""

    WORKER = "worker"
    TRAINER = "trainer"
    LEARNER = "learner"
    RELAY = "relay"


class Mode(StrEnum):
    """The choices of `demo --mode`."""

    JOINT = "joint"
    SHARE = "share"


class Accept(StrEnum):
    """The choices of `join --accept`."""

    VERIFIED = "verified"
    SIGNED = "signed"


class EngineName(StrEnum):
    """The choices of `--engine`."""

    AUTO = "auto"
    TRANSFORMERS = "transformers"
    VLLM = "vllm"
    MLX = "mlx"


class LogFormat(StrEnum):
    """The choices of `--log-format`."""

    TEXT = "text"
    JSON = "json"


def _addresses_option(metavar: str, help_text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=f"{help_text} May be repeated.")


def _parse_amount(text: str) -> int:
    from ..node.run.resources import parse_amount

    try:
        return parse_amount(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _limit_option(metavar: str, help_text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, parser=_parse_amount, help=help_text)


def _parse_name(text: str) -> str:
    from ..node.peer.options import MAX_NAME

    name = text.strip()
    if not 0 < len(name) <= MAX_NAME:
        raise typer.BadParameter(f"a name has 1 to {MAX_NAME} characters, and this has {len(name)}")
    if name.encode(errors="replace").decode() != name:
        raise typer.BadParameter("it is not UTF-8 text")
    return name


# Which node or run a command is about.

Home = Annotated[Path, typer.Option(metavar="DIR", help="The folder that holds this node's key and state.")]
RunFile = Annotated[
    Path, typer.Argument(metavar="RUN.toml", help="The run file, which holds the run's settings.")
]
Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A node's folder, such as the --dir of `train`, or an invite.")
]
ReaderKey = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The owner's key or an admitted one, needed to read a private run by its invite."
    ),
]
StepChoice = Annotated[
    str | None,
    typer.Option(
        metavar="N|best",
        help="The step whose weights to use, or `best` for the best held-out score. Default: the last step.",
    ),
]

# The network.

Listen = Annotated[
    list[str] | None,
    _addresses_option(
        "[HOST:]PORT",
        "Where to listen for peers. A port alone, as in 4001, is opened on every interface, so that other "
        "machines can connect. Port 0 picks a free port, which the node keeps when it restarts. A libp2p "
        "multiaddress works too.",
    ),
]
Announce = Annotated[
    list[str] | None,
    _addresses_option(
        "HOST:PORT",
        "The address that peers should dial, if it differs from --listen, as behind a router. A libp2p "
        "multiaddress works too.",
    ),
]
Peer = Annotated[
    list[str] | None,
    _addresses_option(
        "MULTIADDR", "The address of another peer to dial, such as a relay. It ends in /p2p/ID."
    ),
]
Upnp = Annotated[bool, typer.Option("--upnp", help="Ask the router to forward the port, with UPnP.")]

# Compute and resource limits.

Device = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="The device for the model: auto, cpu, cuda, cuda:N or mps. auto prefers CUDA, then MPS.",
    ),
]
Engine = Annotated[
    EngineName,
    typer.Option(
        help="The engine that workers generate with. auto is vLLM on CUDA and MLX on a Mac, if installed."
    ),
]
TensorParallel = Annotated[
    int,
    typer.Option(
        min=1,
        max=64,
        metavar="N",
        help="Have a worker's vLLM shard the model over N GPUs, starting at --device.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1024,
        metavar="N",
        help="The number of CPU threads, for the model and for each process that runs rewards, tools or "
        "agents. Default: half the cores.",
    ),
]
MaxMemory = Annotated[
    int | None,
    _limit_option(
        "SIZE", "The most memory to use, as in 8GB. Enforced only on Linux, with the CPU as device."
    ),
]
MaxGpuMemory = Annotated[int | None, _limit_option("SIZE", "The most GPU memory to use, as in 16GB.")]
MaxDisk = Annotated[
    int | None,
    _limit_option(
        "SIZE", "The most disk for the node's folder, as in 20GB. Old versions are deleted to fit."
    ),
]
MaxUpload = Annotated[
    int | None,
    _limit_option(
        "RATE", "The most weights and relayed traffic to send to peers in a second, as in 2MB or 20Mbit."
    ),
]

# Output and monitoring.

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Name = Annotated[
    str | None,
    typer.Option(
        "--name", metavar="TEXT", parser=_parse_name, help="This node's name on dashboards. It is public."
    ),
]
TensorBoard = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write each step's metrics to this folder, for TensorBoard."),
]
Wandb = Annotated[
    str | None,
    typer.Option(metavar="PROJECT", help="Send each step's metrics to this Weights & Biases project."),
]
Logs = Annotated[
    LogFormat,
    typer.Option(
        envvar="ROLLSWARM_LOG_FORMAT",
        help="The format of the output. json prints one object a line, and no live view.",
    ),
]
WithDashboard = Annotated[
    bool, typer.Option("--dashboard", help="Serve the web dashboard on localhost while the node runs.")
]
DashboardPort = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=65535,
        metavar="N",
        help="Serve the dashboard on this port. Default: 8470, or a free port if that one is taken.",
    ),
]


def parse_step(step: str | None, name: str = "--step") -> int | Literal["best"] | None:
    """Parse a step's number or "best". `name` is the argument that an error names."""
    if step is None or step == "best":
        return step
    if not step.isdecimal() or len(step) > _MAX_STEP_DIGITS:
        raise typer.BadParameter('expected a step number or "best"', param_hint=name)
    return int(step)


def node_options(
    listen: list[str] | None,
    announce: list[str] | None,
    peers: list[str] | None,
    device: str,
    threads: int | None,
    upnp: bool,
    engine: EngineName = EngineName.AUTO,
    tensor_parallel: int = 1,
    name: str | None = None,
    **limits: int | None,
) -> "Options":
    """Build a node's `Options` from its flags. `limits` are the fields of `ResourceLimits`."""
    from ..node.peer.addresses import parse_announce, parse_listen
    from ..node.peer.options import Options
    from ..node.run.resources import ResourceLimits
    from ..swarm.address import Address

    return Options(
        listen=parse_listen(listen or ()),
        announce=parse_announce(announce or ()),
        peers=[Address.parse(text, dialable=True) for text in peers or ()],
        device=device,
        threads=threads,
        upnp=upnp,
        caps=ResourceLimits(**limits),
        engine=engine.value,
        tensor_parallel=tensor_parallel,
        name=name,
    )

"""What torchrun tells a process about its place. It loads no torch, since every command asks."""

import os
from dataclasses import dataclass
from typing import Self

from ..errors import NodeError

_PLACE = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
)


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many of the ranks are on this machine."""
    host: str
    port: int
    """Of the store through which the ranks find each other."""
    has_store: bool
    """Whether torchrun serves that store. If not, rank 0 must."""
    restarts: int

    @classmethod
    def take(cls) -> Self | None:
        """None unless there are several ranks. It leaves the environment, which local workers inherit."""
        if not is_one_of_several():
            return None
        ours = [name for name in os.environ if name in _PLACE or name.startswith("TORCHELASTIC_")]
        told = {name: os.environ.pop(name) for name in ours}
        return cls(
            rank=int(told["RANK"]),
            size=int(told["WORLD_SIZE"]),
            local_rank=int(told["LOCAL_RANK"]),
            local_size=int(told["LOCAL_WORLD_SIZE"]),
            host=told["MASTER_ADDR"],
            port=int(told["MASTER_PORT"]),
            has_store=told.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            restarts=int(told.get("TORCHELASTIC_RESTART_COUNT", 0)),
        )


def is_one_of_several() -> bool:
    """A cluster may set WORLD_SIZE for machines that each run a node of their own, so that is not enough."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def refuse_under_torchrun(what: str) -> None:
    if is_one_of_several():
        raise unfit_for_ranks(what)


def unfit_for_ranks(what: str) -> NodeError:
    return NodeError(
        f"{what} runs in one process, so start it without torchrun. Only a trainer is spread over ranks: "
        "`rollswarm train` or `rollswarm join --role trainer`, in a run that trains one model."
    )

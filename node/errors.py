"""The errors that the node reports to its user as a message rather than a traceback."""

LIST_ITEM = "\n  - "
"""What starts each line of a message that lists several problems."""


class NodeError(Exception):
    """A problem that the user can fix. The message names the thing, the cause and the remedy."""


class TransientError(NodeError):
    """A failure that may go away by itself, so that starting again later is worth a try."""


class FolderInUse(TransientError):
    """Another process holds the folder's lock."""


class RewardsFailed(TransientError):
    """A step cannot be made, since a reward function fails on all of it or stays down."""


class EpisodesFailed(TransientError):
    """A step cannot be made, since an environment or an agent failed in every episode."""


class Float16Overflow(NodeError):
    """Some of the model's values are too large for float16. It may still run in bfloat16 or float32."""

    def __init__(self) -> None:
        super().__init__(
            "The model overflows float16, whose largest value is 65,504. Set verification.numerics to "
            '"bf16", which has the range of float32, or to "exact".'
        )


class AccessDenied(NodeError):
    """The run does not accept this node's key, and only its owner can change that."""


class Banned(AccessDenied):
    """The run has banned this node's key, and accepts no more work from it."""

    def __init__(self, peer: str, why: str) -> None:
        super().__init__(f"This node is banned from the run ({why}). Its owner can `unban` {peer}.")


def describe_error(error: BaseException) -> str:
    """Summarize a library's exception in one line, to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__

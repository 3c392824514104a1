"""The node's errors, and the words that go into them."""


class NodeError(Exception):
    """Something that the user can mend. The message names the thing, the cause and the remedy."""


class Transient(NodeError):
    """A failure that may pass with nothing changed here, so that a later start is worth a try."""


class FolderInUse(Transient):
    """Another process holds the folder's lock."""


class ShutOut(NodeError):
    """The run does not want this key, and only its owner can change that."""


class Banned(ShutOut):
    """The run will take no more work from this key."""

    def __init__(self, peer: str, why: str) -> None:
        super().__init__(f"This node is banned from the run ({why}). Its owner can `unban` {peer}.")


def describe(error: BaseException) -> str:
    """A library's exception in one line, for the middle of one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__

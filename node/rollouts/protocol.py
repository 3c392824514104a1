"""The requests that a worker sends to a trainer: for leases, and with each lease's answer.

A worker that takes over an episode also asks for the earlier turns, which its lease leaves out.

A trainer's own local workers also get pieces of evaluations with their leases, and answer those apart.
"""

from typing import Annotated

from pydantic import Field

from ...swarm.broadcast.store import Blob
from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, MIB, Count, Hash, Message, Signed
from ..recipe import MAX_GROUP_SIZE, MAX_GROUP_TOKENS, MAX_SEQUENCE
from ..records import Completion, Job, Name, Packed32
from ..run.protocol import Profile
from .scheduler import MAX_HELD

MAX_PIECE_JOBS = MAX_GROUP_SIZE
"""The most jobs in a piece of an evaluation. Each has one row, so a piece is no larger than a lease."""


class LeaseRequest(Message):
    """A worker's request for work."""

    run: Hash
    rows: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)]
    """How many rows the worker's engine runs at once. It gets a whole lease even if that has more."""
    holding: Annotated[tuple[Hash, ...], Field(max_length=MAX_HELD)] = ()
    """The ids of this trainer's leases that it is still to answer. It gives up any others."""
    hold: Annotated[float, Field(ge=0, le=4.5)] = 4.5
    """Seconds for which the trainer may wait for work to come up."""
    profile: Profile = Profile()
    numerics: Name | None = None
    """The run's numerics, as the worker has checked itself for them. It gets leases only while they hold.
    Release 0.1.0 gives none, which stands for the manifest's.
    """
    lease_format: Count = 1
    """The newest format of a lease that the worker reads."""


class SequenceRequest(Message):
    """A worker's request for the sequences that one of its leases continues."""

    lease: Hash


class SequenceReply(Message):
    """The sequences that a lease continues. None if the trainer has forgotten the lease."""

    sequences: Annotated[tuple[Packed32, ...], Field(max_length=MAX_GROUP_SIZE)]


class EvalVersion(Message):
    """The version that is evaluated."""

    step: Count
    policy_hash: Hash
    patch: Blob | None = None
    """If it is not committed yet: the patch that makes it from the version before."""


class EvalPiece(Message):
    """Some of an evaluation's jobs. They hold held-out prompts, so only a local worker gets them."""

    id: Hash
    version: EvalVersion
    jobs: Annotated[tuple[Job, ...], Field(min_length=1, max_length=MAX_PIECE_JOBS)]
    is_followed: bool = False
    """Whether another piece is likely to come before the next lease."""


class EvalAnswer(Message):
    """A local worker's response to a piece."""

    piece: Hash
    completions: Annotated[tuple[tuple[Completion, ...], ...], Field(max_length=MAX_PIECE_JOBS)]
    """Those of each job, in order. Empty if the worker could not load the version."""


class LeaseReply(Message):
    """The leases that a trainer issues in reply."""

    leases: Annotated[tuple[Signed, ...], Field(max_length=MAX_GROUP_SIZE)]
    """All of one version. Empty if no work came up."""
    rest: Annotated[float, Field(ge=0)] = 0.0
    """Seconds for which this worker must back off, because one of its proofs was rejected."""
    evaluation: EvalPiece | None = None
    """To be generated once every lease is answered, and before the next request for more."""


class Receipt(Message):
    """A trainer's reply to an answer."""

    refusal: Name | None
    """Why it was discarded, or None if it is queued for its verdict, which the ledger will show."""


MAX_PROMPT_BYTES = 4 * MAX_SEQUENCE * MAX_GROUP_SIZE
"""The most that the whole prompts of one reply's leases may take."""
_MAX_LEASE_REPLY = 4 * MAX_SEQUENCE * (MAX_GROUP_SIZE + MAX_PIECE_JOBS) + MIB

LEASE = Rpc("lease", LeaseRequest, LeaseReply, max_request=10 * KIB, max_reply=_MAX_LEASE_REPLY, wait=5.0)
SEQUENCES = Rpc(
    "sequences", SequenceRequest, SequenceReply, max_request=KIB, max_reply=MAX_PROMPT_BYTES + MIB
)
ANSWER = Rpc("answer", Signed, Receipt, max_request=8 * MAX_GROUP_TOKENS + 64 * KIB)
EVAL_ANSWER = Rpc("evaluated", EvalAnswer, Receipt, max_request=8 * MAX_SEQUENCE * MAX_PIECE_JOBS + MIB)

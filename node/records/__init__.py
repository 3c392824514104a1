"""The records that peers exchange and store. They are immutable, and import no torch.

Each is the same msgpack on the wire as on disk, so the names and the order of fields are fixed. Read `work`,
`groups` and `commits` in that order, which is the path of a rollout through a step.

| Module | Job |
|---|---|
| `work` | slots, jobs, leases, answers and offers: what workers are asked for, and what comes back |
| `groups` | verified rollouts, their groups, a step's batch, and the evidence for a ban |
| `turns` | joins an episode's turns into one rollout, and splits that into sequences to train on |
| `prefixes` | shortens a lease's prompts to what is new, and restores them |
| `commits` | the ledger's commits, with the owner's orders and the curriculum state that they carry |
| `tokens` | packs token ids and per-token values into bytes |
"""

from .commits import (
    IDENTITY_BYTES,
    MAX_CONTRIBUTIONS,
    MAX_SCORE_DELAY,
    MAX_VOTERS,
    Ban,
    Commit,
    CommitKind,
    Contribution,
    CurriculumState,
    CurriculumTarget,
    LateScore,
    Order,
    OrderKind,
    Role,
    RunningMean,
    SourceState,
)
from .groups import (
    FAILED_ENDINGS,
    MAX_EVIDENCE_ANSWERS,
    BanEvidence,
    Batch,
    Ending,
    Episode,
    Group,
    ProofTrace,
    Rollout,
    Segment,
    SignedAnswer,
    Turn,
    build_rollout,
)
from .prefixes import SequenceIndex, by_hash, sequences_of, with_whole_prompts
from .tokens import (
    BYTES_PER_ID,
    Packed32,
    PackedBfloat16,
    pack_bfloat16,
    pack_ids,
    unpack_bfloat16,
    unpack_floats,
    unpack_ids,
)
from .turns import TurnSequence, join_turns, split_sequences, split_turns, turn_seeds
from .work import (
    MAX_REPLY,
    REJECTIONS,
    Answer,
    Completion,
    DiscardReason,
    Job,
    Lease,
    Name,
    Offer,
    Prefix,
    Reply,
    Row,
    Slot,
    StopIds,
)

__all__ = [
    "BYTES_PER_ID",
    "FAILED_ENDINGS",
    "IDENTITY_BYTES",
    "MAX_CONTRIBUTIONS",
    "MAX_EVIDENCE_ANSWERS",
    "MAX_REPLY",
    "MAX_SCORE_DELAY",
    "MAX_VOTERS",
    "REJECTIONS",
    "Answer",
    "Ban",
    "BanEvidence",
    "Batch",
    "Commit",
    "CommitKind",
    "Completion",
    "Contribution",
    "CurriculumState",
    "CurriculumTarget",
    "DiscardReason",
    "Ending",
    "Episode",
    "Group",
    "Job",
    "LateScore",
    "Lease",
    "Name",
    "Offer",
    "Order",
    "OrderKind",
    "Packed32",
    "PackedBfloat16",
    "Prefix",
    "ProofTrace",
    "Reply",
    "Role",
    "Rollout",
    "Row",
    "RunningMean",
    "Segment",
    "SequenceIndex",
    "SignedAnswer",
    "Slot",
    "SourceState",
    "StopIds",
    "Turn",
    "TurnSequence",
    "build_rollout",
    "by_hash",
    "join_turns",
    "pack_bfloat16",
    "pack_ids",
    "sequences_of",
    "split_sequences",
    "split_turns",
    "turn_seeds",
    "unpack_bfloat16",
    "unpack_floats",
    "unpack_ids",
    "with_whole_prompts",
]

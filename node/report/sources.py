"""A run's sources: what the curriculum wants of each now, and how each has fared."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

from ..records import Commit, CommitKind, Strand
from ..run.chain import RunState
from .panels import SourceRow


@dataclass(frozen=True)
class Source:
    """As of the last commit, which planned the newest open step."""

    name: str
    weight: float
    share: float
    """Of that step's groups: its part of the weights, as any bandit tilts them."""
    levels: tuple[int, int] | None = None
    """Its lowest level and its highest."""
    top: int | None = None
    """The hardest that is drawn."""


def sources_of(state: RunState) -> list[Source]:
    """Empty for a run of one source with no levels."""
    terms, curriculum = state.recipe.sources, state.recipe.curriculum
    aims = [state.source.strands.get(each.name, Strand()).aims[-1] for each in terms]
    parts = state.recipe.shares([aim.favour for aim in aims])
    return [
        Source(
            each.name,
            each.weight,
            part / sum(parts),
            each.difficulty,
            each.difficulty and each.top(aim.top, curriculum),
        )
        for each, aim, part in zip(terms, aims, parts, strict=True)
    ]


def source_rows(
    sources: Sequence[Source], recent: Sequence[Commit], examined: Mapping[str, float]
) -> list[SourceRow]:
    """`examined` has the figures of the step that gave the newest held-out score."""
    since = max((each.step for each in recent if each.kind is CommitKind.ROLLBACK), default=0)
    steps = [each.metrics for each in recent if each.kind is CommitKind.TRAIN and each.step > since]

    def mean(source: str, figure: str) -> float | None:
        """Over groups, of which a source has more in some steps than in others."""
        name, groups = f"sources/{source}/{figure}", f"sources/{source}/groups"
        found = [each for each in steps if name in each and each.get(groups, 0) > 0]
        return fmean([each[name] for each in found], [each[groups] for each in found]) if found else None

    return [
        SourceRow(
            **asdict(each),
            reward=mean(each.name, "reward"),
            flat_share=mean(each.name, "flat_share"),
            eval_reward=examined.get(f"sources/{each.name}/eval_reward"),
        )
        for each in sources
    ]

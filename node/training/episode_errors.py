"""Collecting the errors that ended a step's episodes, for the trainer's own dashboard."""

from collections.abc import Iterable

from ..records import Group
from ..run.episode_errors import MAX_ERROR_CHARS, episode_key
from ..tasks.episodes.redaction import redact

_MAX_SCANNED_CHARS = 8 * MAX_ERROR_CHARS


def collect_episode_errors(groups: Iterable[Group]) -> dict[str, str]:
    """Return each failed episode's error by `episode_key`, without the owner's URLs, folders and keys."""
    errors = {
        episode_key(group, index): error
        for group in groups
        for index, rollout in enumerate(group.rollouts)
        if rollout.episode and (error := rollout.episode.failure or rollout.episode.tool_error)
    }
    shown = {error: _redact_and_shorten(error) for error in set(errors.values())}
    return {key: shown[error] for key, error in errors.items()}


def _redact_and_shorten(error: str) -> str:
    redacted = redact(error[:_MAX_SCANNED_CHARS], known="")  # First, since shortening could split a key.
    is_cut = len(error) > _MAX_SCANNED_CHARS or len(redacted) > MAX_ERROR_CHARS
    return f"{redacted[: MAX_ERROR_CHARS - 1]}…" if is_cut else redacted

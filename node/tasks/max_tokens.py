"""The `sampling.max_tokens` of a new run whose run file leaves it unset.

The choice is made once, and the recipe holds it from then on. It is never less than the 256 that `Sampling`
has as its default, and more only where the model's context has room to spare.
"""

from ..recipe import MAX_GROUP_SIZE, MAX_GROUP_TOKENS, Sampling
from .prompts import Prompts
from .suite import TaskSuite

PREFERRED_MAX_TOKENS = MAX_GROUP_TOKENS // MAX_GROUP_SIZE
"""2,048, which is the most that a group of any size may have."""
_LONG_CONTEXT = 16 * PREFERRED_MAX_TOKENS
"""From this context length, a longer reply takes no room that a prompt is likely to need."""


def choose_max_tokens(suite: TaskSuite, prompts: Prompts, context_length: int) -> int:
    """Return a new run's limit: the run file's, or else one that every listed prompt leaves room for."""
    settings = suite.settings
    if settings.sets_max_tokens:
        return settings.sampling.max_tokens
    least = Sampling().max_tokens
    has_episodes = bool(suite.episode_runner.sources)
    has_unseen_prompts = has_episodes or suite.source.size is None
    # Every learner of a share run must fit the limit, with a model of its own that is not known yet.
    if settings.mode == "share" or (has_unseen_prompts and context_length < _LONG_CONTEXT):
        return least
    wanted = min(PREFERRED_MAX_TOKENS, context_length // 4)
    if has_episodes:  # Each reply gets the whole limit, and half the context is left for the rest.
        wanted = min(wanted, context_length // (2 * settings.episodes.max_turns))
    return prompts.room_for_reply(suite.source.listed, wanted) if wanted > least else least

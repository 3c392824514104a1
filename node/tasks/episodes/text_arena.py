"""The source "textarena:ID": one of TextArena's games for one player, as an environment."""

import difflib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn
from unittest import mock

from ...errors import NodeError, describe_error
from ...extras import how_to_install
from .environment import UnusableEnvironment

PREFIX = "textarena:"


def installed_version() -> str:
    """Return TextArena's version, without importing it. Raises NodeError if it is not installed."""
    try:
        return version("textarena")
    except PackageNotFoundError:
        raise NodeError(f"TextArena's games need textarena. {how_to_install('textarena')}") from None


class TextArenaGame:
    """One game. An observation holds only what is new, since the model's context has all that came before."""

    def __init__(self, game: str, options: dict[str, Any]) -> None:
        """Create the game. Raises UnusableEnvironment if it cannot be played here."""
        import textarena
        from textarena.envs.registration import ENV_REGISTRY

        self._name = f"{PREFIX}{game}"
        if game not in ENV_REGISTRY:
            closest = ", ".join(difflib.get_close_matches(game, ENV_REGISTRY, cutoff=0))
            raise UnusableEnvironment(
                f"{self._name} is not one of TextArena's games. The closest: {closest}."
            )
        self._nltk_packages: list[str] = []
        try:
            with self._offline():
                self._game = textarena.make(game, **options)
        except UnusableEnvironment:
            raise
        except Exception as error:  # Some games lack a file or a package, or need a newer Python.
            remedy = " Check tasks.options." if options else ""
            raise UnusableEnvironment(
                f"{self._name} cannot be made ({describe_error(error)}).{remedy}"
            ) from None
        # The wrappers format the actions, which we want, and repeat all earlier messages, which we do not.
        self._unwrapped = self._game
        while isinstance(self._unwrapped, textarena.Wrapper):
            self._unwrapped = self._unwrapped.env

    def reset(self, seed: int) -> str:
        """Start the game, and return its rules and its opening."""
        try:
            with self._offline():
                self._game.reset(num_players=1, seed=seed)
        except (AssertionError, ValueError) as error:
            if not self._is_for_one_player():
                raise self._needs_more_players(f" ({describe_error(error)})") from None
            raise
        if not self._is_for_one_player():
            raise self._needs_more_players()
        return self._new_messages()

    def step(self, reply: str) -> tuple[str, float, bool]:
        """Make a move. The reward comes at the end of the game."""
        is_done, _ = self._game.step(reply)
        if not is_done:
            return self._new_messages(), 0.0, False
        rewards, _ = self._game.close()
        return "", rewards[0], True

    def _new_messages(self) -> str:
        from textarena import ObservationType

        _, messages = self._unwrapped.get_observation()
        # The player's own move is no news. Some games record it with no valid kind.
        kinds = [kind for kind in ObservationType if kind is not ObservationType.PLAYER_ACTION]
        return "\n".join(text for _, text, kind in messages if kind in kinds)

    def _is_for_one_player(self) -> bool:
        """Return whether `reset` has made the state of a game for one."""
        from textarena import SinglePlayerState

        return isinstance(getattr(self._unwrapped, "state", None), SinglePlayerState)

    def _needs_more_players(self, cause: str = "") -> UnusableEnvironment:
        return UnusableEnvironment(
            f"{self._name} is not a game for one player{cause}. Choose one that is, or write an environment "
            "that plays the opponents."
        )

    @contextmanager
    def _offline(self) -> Iterator[None]:
        """Within the block, keep the game from downloading nltk's data and from connecting to a model."""
        try:
            with (
                mock.patch("nltk.download", self._note_download),
                mock.patch("textarena.agents.OpenRouterAgent", self._refuse_outside_model),
            ):
                yield
        except LookupError as error:
            if type(error) is not LookupError:  # nltk raises no subclass.
                raise
            packages = " ".join(dict.fromkeys(self._nltk_packages or ["words"]))
            raise UnusableEnvironment(
                f"{self._name} needs nltk's data, which rollswarm does not download. "
                f"Run: {sys.executable} -m nltk.downloader {packages}"
            ) from None

    def _note_download(self, packages: str | list[str], *_: Any, **__: Any) -> None:
        self._nltk_packages += [packages] if isinstance(packages, str) else packages

    def _refuse_outside_model(self, *_: Any, **__: Any) -> NoReturn:
        raise UnusableEnvironment(
            f"{self._name} sends the game to a model at OpenRouter, so it can be neither kept on this "
            "machine nor replayed. Choose another game."
        )

"""TextArena's games as a source of tasks."""

import pytest
import textarena

from kit.tasks.episodes import observations, staged
from rollswarm.node import NodeError
from rollswarm.node.tasks.episodes.text_arena import TextArenaGame


def play_directly(seed, replies):
    """Return the whole text that TextArena shows before the last move, and its reward."""
    game = textarena.make("GuessTheNumber-v0", max_number=4)
    game.reset(num_players=1, seed=seed)
    for reply in replies:
        _, text = game.get_observation()
        if game.step(reply)[0]:
            break
    return text, game.close()[0][0]


def test_a_game_shows_each_of_textarenas_messages_once_and_gives_its_reward():
    scripts = [["1", "[2]", "It is [3].", "4"], ["4", "3", "2", "1"], ["Hm?", "No."]]
    tasks = {"source": "textarena:GuessTheNumber-v0", "options": {"max_number": 4}}
    with staged(tasks=tasks, episodes={"processes": 1}) as stage:
        task, marked = stage.suite.source.at(0), stage.play(*scripts)
    for rollout, reward, replies in zip(marked.rollouts, marked.scores.rewards, scripts, strict=True):
        text, expected = play_directly(task.columns["seed"], replies)
        from_game = [part.partition("\n[Player]")[0] for part in text.split("\n[GAME] ")[1:]]
        assert [task.prompt, *observations(rollout)] == from_game and reward == expected
        assert rollout.episode.turn_scores == (*[0] * len(observations(rollout)), expected)
    assert marked.scores.rewards[:2] == [1, 1] and marked.scores.rewards[2] < 1


def test_a_game_that_records_moves_wrongly_is_played_all_the_same():
    game = TextArenaGame("Countdown-v0", {})
    game.reset(1)
    assert "invalid move" in game.step("Hm?")[0]


@pytest.mark.parametrize(
    ("game", "options", "cause"),
    [
        ("Sudokku-v0", {}, "not one of TextArena's games. The closest: Sudoku-v0"),
        ("Sudoku-v0", {"size": 3}, "cannot be made .*size.* Check tasks.options"),
        ("TicTacToe-v0", {}, "not a game for one player"),
        ("PublicGoodsGame-v0", {}, "not a game for one player"),
        ("TwentyQuestions-v0", {}, "a model at OpenRouter"),
        ("Hangman-v0", {}, "-m nltk.downloader words"),
    ],
)
def test_a_game_that_cannot_be_played_here_is_refused_and_downloads_nothing(
    game, options, cause, monkeypatch
):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", lambda *_, **__: pytest.fail("it downloads"))
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with pytest.raises(NodeError, match=cause):
        TextArenaGame(game, options).reset(1)


@pytest.mark.slow
def test_a_refusal_stops_the_launch_and_is_not_taken_for_a_bad_seed(caplog):
    with pytest.raises(NodeError, match=r"^textarena:Nim-v0 is not a game"), staged(tasks="textarena:Nim-v0"):
        pass
    assert "passed over" not in caplog.text

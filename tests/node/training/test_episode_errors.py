"""The errors that ended episodes are redacted, bounded, and tied to their episodes."""

from rollswarm.node.records import Episode, Group, Rollout, Segment, Slot, pack_ids
from rollswarm.node.run import episode_errors
from rollswarm.node.run.episode_errors import MAX_ERROR_CHARS, EpisodeErrorStore, episode_key
from rollswarm.node.training.episode_errors import collect_episode_errors


def group_of(*episodes, token=1):
    segments = (Segment(tokens=pack_ids([token])),)
    rollouts = tuple(Rollout(segments=segments, stopped=False, episode=episode) for episode in episodes)
    slot = Slot(step=1, index=0, version=0, task=0, nonce=bytes(32))
    return Group(slot=slot, temperature=1.0, rollouts=rollouts)


def test_an_error_loses_its_secrets_even_where_it_is_cut_and_fits_no_other_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-0123456789")
    episodes = [
        Episode(failure=f"{key} refused by https://host.example/v1 for /home/owner/agent.py"),
        Episode(),
        Episode(tool_error="x" * (MAX_ERROR_CHARS - 5) + key),
    ]
    EpisodeErrorStore(tmp_path).save(1, collect_episode_errors([group_of(*episodes)]))
    errors = EpisodeErrorStore(tmp_path).load(1)
    assert [errors.get(episode_key(group_of(*episodes), index)) for index in range(3)] == [
        "<secret> refused by <URL> for agent.py",
        None,
        "x" * (MAX_ERROR_CHARS - 5) + "<sec…",
    ]
    assert episode_key(group_of(*episodes, token=2), 0) not in errors


def test_only_the_latest_steps_and_their_first_errors_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_errors, "MAX_STEPS", 2)
    monkeypatch.setattr(episode_errors, "MAX_STEP_ERRORS", 1)
    store = EpisodeErrorStore(tmp_path)
    for step in (20, 1, 9, 10):  # A recovery abandoned the first.
        store.save(step, {"a": "one \udcff", "b": "two", "c": "one \udcff"})
    kept = {"a": "one ?", "c": "one ?"}
    assert [store.load(step) for step in (1, 9, 10, 20)] == [{}, kept, kept, {}]
    EpisodeErrorStore(tmp_path / "deleted").save(1, kept)

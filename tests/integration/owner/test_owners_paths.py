"""No path of the owner's leaves their machine."""

import json
from pathlib import Path

import pytest

from kit.models import save_tiny_model
from kit.runs import REWARDS, write_run
from kit.tasks.episodes import call, observations, staged
from rollswarm.node import NodeError, export
from rollswarm.node.config.settings import ModelSettings, read_settings
from rollswarm.node.owner import orders
from rollswarm.node.run.folder import Folder
from rollswarm.swarm.errors import Refused
from rollswarm.swarm.rpc import Rpc
from rollswarm.swarm.wire import Message

pytestmark = pytest.mark.slow

SECRET = "annlee"
OWNERS_CODE = f"""{REWARDS}
def flaky(completion_ids, **kwargs):
    if sum(completion_ids[0]) % 2:
        open(__file__ + ".missing")
    return low(completion_ids)
"""


def model_with_a_past(folder):
    """As other tools leave one, with paths in each of its settings files."""
    save_tiny_model(folder)
    leftovers = {
        "config.json": {"_name_or_path": str(folder), "teacher": {"checkpoints": [str(folder / "old")]}},
        "generation_config.json": {"assistant": str(folder), "stop_strings": ["/end/of/turn"]},
        "tokenizer_config.json": {"special_tokens_map_file": str(folder / "map.json"), "origin": str(folder)},
    }
    for name, settings in leftovers.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))
    return folder


def test_nothing_that_a_peer_can_get_holds_a_path_and_a_changed_model_is_still_noticed(nodes, tmp_path):
    lab, volunteer = tmp_path / SECRET / "my lab", tmp_path / "volunteer"
    model, home = model_with_a_past(lab / "tiny"), lab / "home"
    run_file = write_run(
        lab,
        model,
        reward=f"{lab}/rewards.py:flaky",
        rewards=OWNERS_CODE,
        tasks={"source": str(lab / "tasks.jsonl")},
        lora={"rank": 2},
        training={"steps": 1},
        eval={"tasks": 0},
    )
    trainer = nodes.train(run_file, home)
    worker = nodes.join(trainer.invite(home), volunteer)
    assert "FileNotFoundError" in trainer.ends()
    worker.ends()

    export(home, tmp_path / "model")
    export(home, tmp_path / "adapter", adapter=True)
    [served] = home.glob("runs/*")
    files = [worker.log, served / "manifest", served / "ledger.sqlite", *served.glob("shards/*")]
    for folder in (volunteer, tmp_path / "model", tmp_path / "adapter"):
        files += filter(Path.is_file, folder.rglob("*"))
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert "tiny" in worker.output
    assert "/end/of/turn" in (tmp_path / "model/generation_config.json").read_text()

    with Folder(home).current_run() as run:
        lora = read_settings(run_file).lora
        assert orders.diff_settings(run, ModelSettings(name=str(model)), lora, run.state.recipe) == {}
        for other in ("tiny", str(tmp_path / "tiny")):
            with pytest.raises(
                NodeError, match=r'model\.name: a path that ends in "tiny" → .* cannot change'
            ):
                orders.diff_settings(run, ModelSettings(name=other), lora, run.state.recipe)


async def test_a_refusal_names_files_without_their_folders(peer):
    rpc, kept = Rpc("test", Message, Message), "/ip4/127.0.0.1/tcp/1 and https://example.org/a/b, 3/4/5"

    async def refuse(_peer, _request):
        raise Refused(f"'/home/Ann Lee/run/rewards.py' (at:/home/{SECRET}/x.txt) or ~/a/b, {kept}")

    await (server := await peer()).serve(rpc, refuse)
    with pytest.raises(Refused) as refusal:
        await (await peer(server)).call(server.id, rpc, Message())
    assert str(refusal.value) == f"'rewards.py' (at:x.txt) or b, {kept}"


def test_a_tools_exception_shows_the_model_only_the_paths_that_it_gave():
    def read(name: str) -> str:
        """Read a note."""
        return Path("/home/annlee/notes", name).read_text()

    tasks = {"source": ["Read it."], "tools": [read]}
    with staged(tasks=tasks, rewards=lambda completions, **_: [0] * len(completions)) as stage:
        played = stage.play([call("read", name="a.txt"), "no"], [call("read", name="/no/such/b.txt"), "no"])
    files = [observations(rollout)[0].rpartition(": ")[2] for rollout in played.rollouts]
    assert files == ["'a.txt'", "'/no/such/b.txt'"]

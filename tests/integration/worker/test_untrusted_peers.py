"""A run among strangers, and a worker in a stranger's run."""

import json
import re
import sys
import tomllib

import pytest

from kit.models import job, save_tiny_model
from kit.nodes import hashes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import OWNER, commit, write_run
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.manifest import Probe
from rollswarm.node.run.resources import total_memory
from rollswarm.swarm.broadcast.store import SHARD_SIZE, Blob

pytestmark = pytest.mark.slow


def test_cheaters_and_throwaway_keys_change_no_hash(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, training={"steps": 8})
    expected = ReferenceTrainer(run_file, tmp_path / "reference").train(until=8)
    trainer = nodes.train(run_file, home := tmp_path / "trainer")
    mob = nodes.adversaries(1, 4, 2.0, invite := trainer.invite(home), tmp_path / "mob")
    mob.until(lambda: mob.output.count("cheat:") > 1 and mob.output.count("throwaway:") > 8, "a siege")
    worker = nodes.join(invite, tmp_path / "honest")
    trainer.until(lambda: len(hashes(home)) == 9, "the last step")
    mob.destroy()
    trainer.ends()
    worker.ends()
    assert hashes(home) == expected and len(set(expected)) == 9
    peers = {peer["id"]: peer for peer in nodes.status(home)["peers"]}
    assert set(peers.pop(nodes.id(tmp_path / "honest"))["rejected"]) <= {"stale"}
    assert any("wrong_weights" in peer["rejected"] for peer in peers.values())


def test_a_bf16_run_is_calibrated_trains_on_bfloat16_work_and_can_be_amended(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, verification={"numerics": "bf16"})
    measured = tomllib.loads(nodes.run("calibrate", run_file, "--threads", 1))["verification"]
    trainer = nodes.train(run_file, home := tmp_path / "trainer")
    worker = nodes.misbehave("bfloat16", trainer.invite(home), tmp_path / "worker")
    trainer.ends()
    worker.ends()
    with Folder(home).current_run() as run:
        assert run.manifest.recipe.verification.model_dump(exclude={"max_drift"}) == measured
    status = nodes.status(home)
    assert status["peers"][1]["accepted"] == 24 and status["metrics"]["logit_error"] > 1e-3

    write_run(tmp_path / "run", model_folder, verification=measured | {"margin": 9.0}, training={"steps": 5})
    output = nodes.train(run_file, home, workers=1).ends()
    assert f"verification.margin: {measured['margin']} → 9.0" in output


SERVE = """
import asyncio, sys
from pathlib import Path
from rollswarm.node.report.activity import Activity
from rollswarm.node import lifecycle
from rollswarm.node.peer import listening, node, options
from rollswarm.node.run.folder import Folder

async def serve(folder):
    with folder.current_run() as run:
        async with listening.listen(folder, run.id, (), options.Options(), Activity()) as way:
            await node.Node.attach(run, way, Activity()).serve()
            await way.run_connected(asyncio.Event().wait())

lifecycle.run_until_signalled(serve(Folder(Path(sys.argv[1]))))
"""


def hostile_run(folder, bait, appetite):
    """Signed and well formed. Bloom's attention takes memory by the square of a prompt's length: 57 GB."""
    machine = ReferenceTrainer(write_run(folder, save_tiny_model(folder / "model", "bloom")), folder / "home")
    manifest = machine.run.manifest
    config = json.loads(manifest.model.config) | {
        "auto_map": dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], f"{bait}--code.Model"),
        "_name_or_path": str(bait),
    }
    changes = {"model": manifest.model.model_copy(update={"name": str(bait), "config": json.dumps(config)})}
    if appetite == "memory":
        jobs = (job([5] * 60_000, rows=1),)
        changes["probe"] = Probe(jobs=jobs, completions=manifest.probe.completions[:1])
    signed = manifest.model_copy(update={"owner": OWNER.id, **changes}).sign(OWNER)
    with machine.folder.add_run(signed, machine.run.shards) as run:
        machine.folder.update_state(run=run.id.hex())
        commit(run)
        for _ in range(2):
            commit(run, patch=Blob(size=4096 * SHARD_SIZE, shards=(bytes(32),) * 4096))
    return machine.folder.path


@pytest.mark.parametrize(
    ("appetite", "refusal"),
    [("memory", "takes more memory than this node has, or said"), ("disk", "more than its model can need")],
)
def test_a_strangers_manifest_gets_no_code_run_no_file_written_and_no_more_than_was_stated(
    nodes, tmp_path, appetite, refusal
):
    (bait := tmp_path / "bait").mkdir()
    (bait / "code.py").write_text(f"open({str(bait / 'ran')!r}, 'w')")
    home = hostile_run(tmp_path / "stranger", bait, appetite)
    invite = nodes.start(home, program=(sys.executable, "-c", SERVE)).invite(home)

    def elsewhere():
        paths = (path.relative_to(tmp_path) for path in tmp_path.rglob("*"))
        return {path for path in paths if not path.parts[0].startswith(("worker", "stranger", "process-"))}

    before = elsewhere()
    output = nodes.join(invite, tmp_path / "worker").ends(75 if appetite == "memory" else 78)
    stated = 1e9 * float(re.search(r"It may take up to ([\d.]+) GB more memory", output)[1])
    assert stated < 3e9 + total_memory() / 10 and refusal in output
    assert elsewhere() == before

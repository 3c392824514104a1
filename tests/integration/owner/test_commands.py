import subprocess
import sys

import pytest

from kit.runs import commit, manifest, write_run
from rollswarm.cli.main import main
from rollswarm.node.run.folder import Folder
from rollswarm.swarm import Identity

LIGHT = """
import sys
from rollswarm.cli.main import app
app(sys.argv[1:], standalone_mode=False)
assert not {"torch", "transformers", "hivemind"} & sys.modules.keys()
"""


def test_help_id_and_a_folders_status_load_no_torch(tmp_path):
    folder = Folder(tmp_path)
    with folder.add_run(manifest()) as run:
        folder.update_state(run=run.id.hex())
        commit(run)
    for arguments, expected in [
        (["--help"], "demo"),
        (["id", "--home", tmp_path], folder.identity().id),
        (["status", tmp_path], run.id.hex()),
    ]:
        assert expected in subprocess.check_output([sys.executable, "-c", LIGHT, *arguments], text=True)


def test_native_windows_is_sent_to_wsl(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="wsl --install"):
        patch.setattr(sys, "platform", "win32")
        main()


def test_an_id_is_made_once(nodes, tmp_path):
    assert nodes.id("new") == nodes.id("new") == Identity.load(tmp_path / "new" / "node.key").id


@pytest.mark.parametrize(
    ("arguments", "cause", "status"),
    [
        (["train", "absent.toml", "--dir", "home"], "absent.toml cannot be read", 78),
        (["train", "run.toml", "--dir", "home", "--listen", "127.0.0.1"], "does not end in a port", 78),
        (["train", "run.toml", "--dir", "home", "--device", "tpu"], "no device 'tpu'", 78),
        (["train", "run.toml", "--dir", "home"], 'model.name: "no/such-model" cannot be loaded', 75),
        (["join", "rollswarm1-abc", "--home", "home"], "cut short or mistyped", 78),
        (["status", "home"], "home holds no run", 1),
        (["status", "~nobody-at-all/x"], "holds no run", 1),
        (["status", "x" * 300], "File name too long", 1),
        (["id", "--home", "run.toml"], "run.toml is a file", 1),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else None,
)
def test_bad_input_gets_one_message_and_starts_no_run(nodes, tmp_path, arguments, cause, status):
    write_run(tmp_path, "no/such-model")
    output = nodes.run(*arguments, status=status)
    [message] = (line for line in output.splitlines() if not line.startswith("…"))
    assert message.startswith("error: ") and cause in message
    assert Folder(tmp_path / "home").load_state().run is None

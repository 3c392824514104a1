"""`export --push`, with the real huggingface_hub client against a stand-in for the hub."""

import traceback

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from kit.hub import READ_TOKEN, WRITE_TOKEN, Repo, running_hub
from kit.models import TEMPLATE
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError, export
from rollswarm.node.policy import export as exporting

IDS = torch.tensor([[0, 40, 41, 42]])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)  # HF_ENDPOINT is read on import.
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield hub


@pytest.fixture(scope="module")
def machine(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("pushed")
    run_file = write_run(folder, model_folder, lora={"rank": 2}, training={"groups_per_step": 2})
    machine = ReferenceTrainer(run_file, folder / "home")
    machine.train(until=1)
    return machine


def test_a_push_is_private_holds_the_export_alone_and_loads_as_the_policy(
    hub, machine, model_folder, tmp_path
):
    home, out = machine.folder.path, tmp_path / "out"
    expected = machine.versions.checkout(1).model(IDS).logits
    assert export(home, out, adapter=True, push="model") == 1
    repo = hub.repos["tester/model"]
    assert repo.private
    assert repo.files == {".gitattributes": b""} | {path.name: path.read_bytes() for path in out.iterdir()}
    assert b'from_pretrained(base, "tester/model")' in repo.files["README.md"]
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    assert torch.equal(PeftModel.from_pretrained(base, repo.save(tmp_path / "first"))(IDS).logits, expected)
    uploaded = list(repo.files.values())

    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    unrelated = ["LICENSE", "checkpoint-5/model.safetensors"]
    repo.files |= dict.fromkeys(stale + unrelated, b"old")
    _, upload = exporting.push(home, None, "tester/model")
    assert upload.removed == ["adapter_config.json", "adapter_model.safetensors", *stale]
    assert repo.commits == 2 and {name for name, data in repo.files.items() if data == b"old"} == {*unrelated}
    received = repo.save(tmp_path / "second")
    logits = AutoModelForCausalLM.from_pretrained(received)(IDS).logits
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    assert AutoTokenizer.from_pretrained(received).chat_template == TEMPLATE
    for private in (str(model_folder.parent).encode(), WRITE_TOKEN.encode(), machine.folder.key.read_bytes()):
        assert not any(private in data for data in (*uploaded, *repo.files.values()))


@pytest.mark.parametrize(
    ("token", "options", "cause"),
    [
        ("", {"push": "new"}, "no Hugging Face token"),
        ("hf_made_up_wrong", {"push": "new"}, "does not accept"),
        ("hf_made_up\x01", {"push": "new"}, "characters that no token has"),
        (READ_TOKEN, {"push": "new"}, "does not let your token write to new"),
        (READ_TOKEN, {"push": "tester/hidden"}, "does not let your token write"),
        (WRITE_TOKEN, {"push": "other/new"}, "does not let your token write"),
        (WRITE_TOKEN, {"push": "open"}, "is a public repository. Add --public"),
        (WRITE_TOKEN, {"push": "hidden", "public": True}, "is a private repository"),
        (WRITE_TOKEN, {"push": "a/b/c"}, "not a repository's id"),
        (WRITE_TOKEN, {"push": "new", "step": 9}, "no step 9"),
        (WRITE_TOKEN, {"public": True}, "nothing without push"),
    ],
)
def test_a_push_that_cannot_succeed_fails_before_the_model_is_built(
    hub, machine, tmp_path, monkeypatch, token, options, cause
):
    hub.repos = {"tester/open": Repo(private=False), "tester/hidden": Repo(private=True)}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(exporting, "build_policy", lambda *_: pytest.fail("the model was built"))
    with pytest.raises(NodeError, match=cause) as caught:
        export(machine.folder.path, tmp_path / "out", **options)
    assert "hf_made_up" not in "".join(traceback.format_exception(caught.value))
    assert not (tmp_path / "out").exists() and len(hub.repos) == 2


def test_a_push_that_another_overtakes_keeps_its_folder(hub, machine, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(f"{WRITE_TOKEN}\n")
    hub.before_commit = lambda: setattr(hub.repos["tester/model"], "commits", 1)
    with pytest.raises(NodeError, match=r"changed during the upload.*complete in"):
        export(machine.folder.path, tmp_path / "out", adapter=True, push="model", public=True)
    assert hub.repos["tester/model"] == Repo(private=False, commits=1)
    assert (tmp_path / "out/adapter_model.safetensors").exists()

"""`rollswarm serve` on a folder, which a trainer goes on writing to."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import openai
import pytest
import pytest_asyncio
import torch

from kit.models import EOS, tiny_model, tiny_tokenizer
from kit.nodes import eventually
from kit.reference_trainer import ReferenceTrainer
from kit.runs import TRAINER, write_run
from rollswarm.node.commands import serve as serving
from rollswarm.node.errors import NodeError
from rollswarm.node.inference.batch import DecodeBatch
from rollswarm.node.owner.orders import sign_recovery
from rollswarm.node.policy.compute import Compute
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.state import Certificate
from rollswarm.node.tasks.endpoint.generation import Generator
from rollswarm.swarm import Identity

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("serve")]

CHAT = [{"role": "user", "content": "Say something"}]
LONG = 900


class Engine:
    """Counts the server's decode steps by their rows, and holds the engine from step `holds_at` on."""

    def __init__(self):
        self.batch_sizes = []
        self.submitted = []
        self.holds_at = None
        self.released = threading.Event()

    def before_step(self, batch):
        if threading.current_thread() is not threading.main_thread():  # Which the trainer has.
            self.batch_sizes.append(len(batch))
            if len(self.batch_sizes) == self.holds_at:
                assert self.released.wait(60)

    def hold_at(self, step):
        self.batch_sizes, self.submitted, self.holds_at = [], [], step


@pytest.fixture
def engine(monkeypatch):
    engine, step, submit = Engine(), DecodeBatch.step, Generator.submit
    monkeypatch.setattr(Generator, "submit", lambda *both: engine.submitted.append(both[1]) or submit(*both))
    monkeypatch.setattr(DecodeBatch, "step", lambda batch: engine.before_step(batch) or step(batch))
    yield engine
    engine.released.set()


@asynccontextmanager
async def served(folder, api_key="any"):
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "go_offline", lambda: None)
        patch.setattr(serving, "_FOLDER_POLL_SECONDS", 0.02)
        activity = Activity(lambda note: notes.append(note.text))
        task = asyncio.create_task(serving.serve(folder, None, "127.0.0.1", 0, Compute("cpu", 1), activity))
        await eventually(lambda: len(notes) == 2 or (task.done() and task.result()))
        async with openai.AsyncOpenAI(base_url=notes[1], api_key=api_key, max_retries=0) as client:
            yield client
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@pytest.fixture(scope="module")
def trainer(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("serve")
    training = {"groups_per_step": 1, "learning_rate": 0.02}
    return ReferenceTrainer(write_run(folder, model_folder, training=training), folder / "home")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(trainer):
    async with served(trainer.folder) as client:
        yield client


async def ask(client, **fields):
    fields = {"model": "any", "messages": CHAT, "extra_body": {"return_token_ids": True}, **fields}
    return await client.chat.completions.create(**fields)


async def tokens(client, **fields):
    return (await ask(client, **fields)).choices[0].token_ids


async def seed_for(client, length):
    """A seed with which the reply does not end by itself before so many tokens."""
    for seed in range(100):
        if len(await tokens(client, seed=seed, max_tokens=length)) == length:
            return seed
    raise AssertionError


async def test_temperature_0_gives_what_transformers_decodes_greedily(client):
    prompt = tiny_tokenizer().apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        expected = tiny_model().generate(**prompt, do_sample=False, max_new_tokens=20, eos_token_id=EOS)
    response = await ask(client, temperature=0, max_tokens=20)
    assert response.prompt_token_ids + response.choices[0].token_ids == expected[0].tolist()
    assert response.model == "rollswarm@0"


async def test_a_seed_repeats_a_reply_and_the_runs_length_is_only_a_default(client):
    seed = await seed_for(client, 12)
    longer, default = await tokens(client, seed=seed, max_tokens=12), await tokens(client, seed=seed)
    assert longer[:8] == default != await tokens(client, seed=seed + 1)
    assert await tokens(client) != await tokens(client)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        await ask(client, max_tokens=1024)


async def test_a_request_joins_the_running_batch_and_leaves_it_with_its_client(client, engine):
    seed = await seed_for(client, 40)
    engine.hold_at(20)
    stream = await ask(client, seed=seed, max_tokens=LONG, stream=True)  # It begins while the engine is held.
    await eventually(lambda: len(engine.batch_sizes) == 20)
    await stream.close()
    other = asyncio.create_task(ask(client, seed=seed))
    await eventually(lambda: len(engine.submitted) == 2 and engine.submitted[0].unwanted_rows)
    engine.released.set()
    await other
    assert max(engine.batch_sizes) == 2 and engine.batch_sizes[-1] == 1 and len(engine.batch_sizes) < 40


async def test_a_stop_string_ends_the_generation_and_is_never_streamed(client, engine):
    seed = await seed_for(client, 60)
    text = (await ask(client, seed=seed, max_tokens=20)).choices[0].message.content
    stop = text.rstrip("\ufffd")[-3:]
    engine.hold_at(21)
    pieces = []
    async for chunk in await ask(client, seed=seed, max_tokens=LONG, stop=stop, stream=True):
        await eventually(lambda: engine.submitted[0].unwanted_rows)
        engine.released.set()
        pieces.append(chunk.choices[0].delta.content or "")
    assert "".join(pieces) == text[: text.index(stop)] and len(engine.batch_sizes) <= 22


async def test_new_weights_wait_for_the_open_requests_and_later_ones_get_them(
    trainer, client, engine, monkeypatch
):
    seed = await seed_for(client, 40)
    before = (await ask(client, seed=seed, max_tokens=40)).choices[0].message.content
    wanted, paused = asyncio.Event(), Generator.paused
    monkeypatch.setattr(Generator, "paused", lambda generator: wanted.set() or paused(generator))
    engine.hold_at(20)
    stream = await ask(client, seed=seed, max_tokens=40, stream=True)
    trainer.train(until=1)
    await wanted.wait()
    later = asyncio.create_task(ask(client, seed=seed, max_tokens=40))
    await eventually(lambda: len(engine.submitted) == 2)
    engine.released.set()
    chunks = [chunk async for chunk in stream]
    later = await later

    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert len(pieces) > 1 and "".join(pieces) == before != later.choices[0].message.content
    assert ({chunk.model for chunk in chunks}, later.model) == ({"rollswarm@0"}, "rollswarm@1")
    model = await client.models.retrieve("rollswarm")
    assert (model.version, model.policy_hash) == (1, trainer.run.ledger.commit_of(1).policy_hash.hex())


async def test_a_version_that_a_recovery_abandons_is_no_longer_served(tmp_path, model_folder):
    run_file = write_run(tmp_path, model_folder, training={"groups_per_step": 1})
    trainer = ReferenceTrainer(run_file, tmp_path / "home")
    trainer.train(until=1)
    parent = trainer.run.state
    trainer.train(until=2)
    async with served(trainer.folder) as client:
        assert (await ask(client)).model == "rollswarm@2"
        order = sign_recovery(parent, TRAINER.id, Identity.load(trainer.folder.owner_key))
        trainer.run.ledger.append(Certificate.of(parent.build_order_commit(order), TRAINER))
        while (response := await ask(client)).model == "rollswarm@2":
            pass
        assert response.model == "rollswarm@1"


async def test_a_key_is_required_once_it_is_set_and_the_folder_is_left_as_it_was(trainer, monkeypatch):
    def files():
        paths = trainer.folder.path.rglob("*")
        return {
            path: path.read_bytes() for path in paths if path.is_file() and not path.name.endswith("-shm")
        }

    before = files()
    monkeypatch.setenv(serving.KEY_VARIABLE, key := "a-secret-of-some-length")
    async with served(trainer.folder, key) as client:
        await ask(client, extra_headers={"Host": "behind-a-proxy.example"})
        with pytest.raises(openai.AuthenticationError):
            await ask(client.with_options(api_key="another"))
    assert files() == before


@pytest.mark.parametrize(("key", "cause"), [("", "Set ROLLSWARM_API_KEY"), ("short", "at least 16")])
async def test_it_does_not_listen_beyond_loopback_without_a_good_key(tmp_path, monkeypatch, key, cause):
    monkeypatch.setenv(serving.KEY_VARIABLE, key)
    monkeypatch.delattr(serving, "listen")
    with pytest.raises(NodeError, match=cause):
        await serving.serve(Folder(tmp_path), None, "0.0.0.0", 0, Compute("cpu", 1), Activity())

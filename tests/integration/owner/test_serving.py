"""`rollswarm serve` by invite, while the run trains."""

import re
import signal

import openai
import pytest

from kit.nodes import hashes
from kit.runs import write_run

pytestmark = pytest.mark.slow

STEPS = 3


def test_a_server_follows_a_run_to_its_last_version_and_outlives_it(nodes, tmp_path, model_folder):
    training = {"steps": STEPS, "groups_per_step": 2, "learning_rate": 0.01}
    home = tmp_path / "home"
    trainer = nodes.train(write_run(tmp_path, model_folder, training=training), home)
    invite = trainer.invite(home)
    server = nodes.start("serve", invite, "--port", 0, "--threads", 1)
    address = server.until(lambda: re.search(r"http://127\S+/v1", server.output), "the API's address")[0]

    with openai.OpenAI(base_url=address, api_key="any", max_retries=0) as client:

        def ask():
            messages = [{"role": "user", "content": "Say something"}]
            response = client.chat.completions.create(model="any", messages=messages, seed=1, max_tokens=24)
            return response.model, response.choices[0].message.content

        replies = [ask()]
        nodes.join(invite, tmp_path / "worker")
        server.until(
            lambda: replies.append(ask()) or replies[-1][0] == f"rollswarm@{STEPS}", "the last version"
        )
        trainer.ends()
        assert ask() == replies[-1] and client.models.retrieve("rollswarm").policy_hash == hashes(home)[-1]

    assert replies[0][0] == "rollswarm@0" and replies[0][1] != replies[-1][1]
    assert len(set(replies)) == len(dict(replies)), "one version gave two replies"
    server.signal(signal.SIGTERM)
    server.ends(128 + signal.SIGTERM)

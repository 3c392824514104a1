"""Streaming a reply token by token gives the texts of the whole reply, and nothing of its markup."""

import json

import pytest

from kit.tasks.episodes import DATE
from kit.tasks.templates import tokenizer_of
from rollswarm.node.config.settings import TaskSettings
from rollswarm.node.records import Rollout, Segment, pack_ids
from rollswarm.node.tasks.endpoint.chat_route import ChatRoute
from rollswarm.node.tasks.endpoint.codec import Codec
from rollswarm.node.tasks.endpoint.history import History
from rollswarm.node.tasks.endpoint.responses_route import ResponsesRoute
from rollswarm.node.tasks.prompts import Prompts
from rollswarm.node.tasks.task import Task

CHAT = [{"role": "user", "content": "How far?"}]
CALL = '<tool_call>{"name": "route", "arguments": {}}</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant<|channel|>"


def streamed(route, name, end, said):
    """The events of a reply that is drafted at each token, and of its end."""
    tokenizer = tokenizer_of(name, end, special_tags=False)
    prompts = Prompts(tokenizer, TaskSettings(source="requests"), 9999, 999, DATE)
    codec = Codec(Task("row 1", "", {}), prompts, 999, ["STOP"])
    [prompt] = route.query.prompts
    given = Segment(tokens=codec.encode(route.query, prompt, History()).tokens)
    ids = tokenizer.encode(said + end, add_special_tokens=False)

    def rollout(count):
        sampled = Segment(tokens=pack_ids(ids[:count]), behaviour_logprobs=b"")
        return Rollout(segments=(given, sampled), stopped=count == len(ids))

    events = []
    for count in range(1, len(ids)):
        events += route.draft_events(codec.draft(route.query, 0, rollout(count)))
    events += route.last_events([codec.read(route.query, prompt, rollout(len(ids)))])
    return [json.loads(event.partition("data: ")[2]) for event in events if "[DONE]" not in event]


@pytest.mark.parametrize(
    ("name", "end", "said", "reasoning", "content"),
    [
        ("qwen3", "<|im_end|>", f"<think>\nHm, é.\n</think>\n\nA < b, ü.\n{CALL}", "Hm, é.", "A < b, ü."),
        ("qwen3_thinking_2507", "<|im_end|>", "Hm, é.</think> Nine STO STOP ten", "Hm, é.", "Nine STO "),
        ("gptoss", "<|return|>", f"{HARMONY}final<|message|>Nine km.", "Hm, é.", "Nine km."),
        ("gemma3", "<end_of_turn>", f" Look: {CALL} soon", "", " Look:  soon"),
    ],
    ids=["call", "stop string", "channels", "our format"],
)
def test_the_deltas_add_up_to_the_reply(name, end, said, reasoning, content):
    chunks = streamed(
        ChatRoute({"messages": CHAT, "tools": [{"function": {"name": "route"}}]}), name, end, said
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
    assert "".join(delta.get("content", "") for delta in deltas) == content
    assert sum("content" in delta for delta in deltas) > 4

    route = ResponsesRoute({"input": CHAT, "tools": [{"type": "function", "name": "route"}]})
    events = streamed(route, name, end, said)
    for kind, text in [("reasoning_text", reasoning), ("output_text", content)]:
        assert (
            "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta") == text
        )
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]

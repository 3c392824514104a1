"""What OpenAI's client gets from the endpoint: responses, streams, errors and refusals."""

import asyncio
import json
from urllib.parse import urlsplit

import openai
import pytest

from kit.nodes import eventually
from kit.tasks.endpoint import ScriptedPolicy
from kit.tasks.templates import tokenizer_of
from rollswarm.node.records import Ending
from rollswarm.node.tasks.endpoint import guard, server

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.filterwarnings("ignore:^deprecated$")]

END = "<|im_end|>"
ASK = {"model": "any", "messages": [{"role": "user", "content": "How far?"}]}
FUNCTION = {"name": "route", "parameters": {"type": "object", "properties": {"city": True}}, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>{"name":"route","arguments":{"city":"São Paulo"}}</tool_call>'
FULL_REPLY = f"<think>Hm.</think>I'll look.{CALL}{CALL}{END}"
CHAT = "/chat/completions"


async def send_raw(client, *lines, body=b""):
    """Send a request's bytes as they are. Return the status and the error, though the body be unfinished."""
    address = urlsplit(str(client.base_url))
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = [f"POST /v1{CHAT} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {client.api_key}", *lines]
    writer.write("\r\n".join([*head, "", ""]).encode() + body)
    status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
    error = json.loads(await reader.readuntil(b"}}"))["error"]
    writer.close()
    return status, error["code"]


async def test_a_response_has_its_parts_its_tokens_and_the_same_ids_every_time(connect):
    responses = []
    for _ in range(2):
        policy, client = connect()
        policy.says(FULL_REPLY)
        extra = {"return_token_ids": True}
        responses.append(
            await client.chat.completions.create(**ASK, tools=TOOLS, logprobs=True, extra_body=extra)
        )
    response = responses[1]
    [choice] = response.choices
    calls = choice.message.tool_calls

    assert type(response).model_validate(response.to_dict()) == response
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "I'll look.")
    assert [call.function.arguments for call in calls] == ['{"city": "São Paulo"}'] * 2
    assert calls[0].id != calls[1].id and choice.finish_reason == "tool_calls"
    assert (response.prompt_token_ids, choice.token_ids) == (policy.prompts[0], policy.replies[0])
    assert response.usage.completion_tokens == len(choice.logprobs.content) == len(policy.replies[0])
    assert (choice.logprobs.content[1].token, choice.logprobs.content[1].logprob) == ("H", -0.25)
    assert responses[0].model_dump(exclude={"created"}) == response.model_dump(exclude={"created"})


async def test_a_stream_adds_up_to_the_response(connect):
    policy, client = connect()
    policy.says(FULL_REPLY, f"No.{END}", FULL_REPLY, f"No.{END}")
    fields = ASK | {"tools": TOOLS, "n": 2}
    whole = await client.chat.completions.create(**fields)
    async with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()

    def summary(response):
        message = response.choices[0].message
        calls = [(call.id, call.function.arguments) for call in message.tool_calls]
        endings = [(choice.message.content, choice.finish_reason) for choice in response.choices]
        return response.id, response.usage, message.reasoning_content, calls, endings

    assert summary(streamed) == summary(whole)


async def test_completions_take_token_ids_and_batches_and_stream(connect):
    policy, client = connect()
    policy.says(f"a{END}", "bcd", f"e{END}")
    response = await client.completions.create(model="any", prompt=[[5, 6], [7]], max_tokens=2, logprobs=1)
    options = {"stream_options": {"include_usage": True}, "extra_body": {"return_token_ids": True}}
    first, last = [
        c async for c in await client.completions.create(model="x", prompt=[8], stream=True, **options)
    ]
    assert sorted(policy.prompts) == [[5, 6], [7], [8]]
    assert [(choice.text, choice.finish_reason) for choice in response.choices] == [
        ("a", "stop"),
        ("bc", "length"),
    ]
    assert response.choices[1].logprobs.token_logprobs == [0, -0.25] and response.usage.prompt_tokens == 3
    assert (first.choices[0].text, first.choices[0].token_ids) == ("e", policy.replies[2])
    assert last.usage.total_tokens == 3


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
async def test_the_responses_api_keeps_the_sampled_tokens_too(connect, is_streamed):
    policy, client = connect()
    policy.says(FULL_REPLY, f"Nine.{END}")
    fields = {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}

    async def respond(items):
        if not is_streamed:
            return await client.responses.create(input=items, **fields)
        async with client.responses.stream(input=items, **fields) as stream:
            deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            response = await stream.get_final_response()
        assert "".join(deltas) == response.output_text
        return response

    first = await respond("How far?")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "9 km"} for c in first.output[2:]
    ]
    second = await respond([*ASK["messages"], *(item.to_dict() for item in first.output), *results])

    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert openai.types.responses.Response.model_validate(second.to_dict()).output_text == "Nine."
    before = policy.prompts[0] + policy.replies[0]
    assert policy.prompts[1][: len(before)] == before and second.usage.input_tokens == len(policy.prompts[1])
    assert policy.tokenizer.decode(policy.prompts[1]).count("9 km") == 2


async def test_limits_and_stop_strings_are_the_runs_or_tighter(connect):
    policy, client = connect(max_tokens=6, context=62)
    policy.says(*["one two three"] * 4)
    longer = [{"role": "user", "content": "x" * 40}]
    requests = [{"max_tokens": 999}, {"max_completion_tokens": 2}, {"stop": ["", " t"]}, {"messages": longer}]
    choices = [(await client.chat.completions.create(**ASK | fields)).choices[0] for fields in requests]
    assert policy.limits == [6, 2, 6, 62 - len(policy.prompts[3])] and policy.limits[3] < 6
    endings = [(choice.message.content, choice.finish_reason) for choice in choices[:3]]
    assert endings == [("one tw", "length"), ("on", "length"), ("one", "stop")]


@pytest.mark.parametrize(
    ("fields", "said", "content", "calls"),
    [
        ({"tool_choice": "none"}, CALL, CALL, 0),
        ({"parallel_tool_calls": False}, CALL + CALL, None, 1),
        ({}, '<tool_call>{"name": </tool_call>', '<tool_call>{"name": </tool_call>', 0),
        ({}, "<think>On and on", "", 0),
    ],
    ids=["none", "one at most", "malformed", "endless reasoning"],
)
async def test_what_is_not_taken_as_a_call(connect, fields, said, content, calls):
    policy, client = connect()
    policy.says(said + END)
    message = (await client.chat.completions.create(**ASK, tools=TOOLS, **fields)).choices[0].message
    assert (message.content, len(message.tool_calls or ())) == (content, calls)


async def test_fields_that_cannot_be_honoured_are_reported_once_and_the_agent_goes_on(served, connect):
    warnings = served[2]
    policy, client = connect()
    policy.says(END, END, END)
    await client.chat.completions.create(
        **ASK, temperature=1, top_p=1, frequency_penalty=0, tool_choice="auto"
    )
    assert not warnings
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    for _ in range(2):
        fields = {"temperature": 0, "top_p": 0.5, "tool_choice": "required", "response_format": schema}
        await client.chat.completions.create(**ASK, **fields)
    topics = ["top_p", "a tool call", "JSON", "sampling.temperature = 1"]
    assert all(topic in warning for topic, warning in zip(topics, warnings, strict=True))
    assert '{"type": "integer"}' in policy.tokenizer.decode(policy.prompts[1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [200, 1_100_000])
async def test_an_overflow_of_the_context_has_openais_code_and_words(connect, stream, length):
    policy, client = connect(context=100, max_tokens=8)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as caught:
        messages = [{"role": "user", "content": "x" * length}]
        await client.chat.completions.create(model="any", messages=messages, stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert policy.session.limit_reached is Ending.CONTEXT_LIMIT


async def test_the_turn_limit_counts_choices_and_open_requests(connect):
    policy, client = connect(max_turns=3)
    policy.says(END, END, reply := asyncio.Future())
    await client.chat.completions.create(**ASK, n=2)
    assert policy.session.idle_since is not None
    last = asyncio.create_task(client.chat.completions.create(**ASK))
    await eventually(lambda: len(policy.prompts) == 3)
    assert (policy.session.limit_reached, policy.session.idle_since) == (None, None)
    with pytest.raises(openai.BadRequestError, match="max_turns"):
        await client.chat.completions.create(**ASK)
    reply.set_result(END)
    await last
    assert policy.session.limit_reached is Ending.TURN_LIMIT and len(policy.session.exchanges) == 3


def with_message(**message):
    return {"messages": [*ASK["messages"], message]}


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "param"),
    [
        (CHAT, '{"messages": ', 400, "invalid_json", None),
        (CHAT, b"\xff", 400, "invalid_json", None),
        (CHAT, [], 400, "invalid_json", None),
        (CHAT, '{"a": "]]\\"", "b": ' + "[" * 100_000, 400, "request_too_deep", None),
        (CHAT, {}, 400, "missing_required_parameter", "messages"),
        (CHAT, {"messages": []}, 400, "invalid_value", "messages"),
        (CHAT, with_message(role="wizard"), 400, "invalid_value", "messages[1].role"),
        (
            CHAT,
            with_message(role="user", content=[{"type": "image_url"}]),
            400,
            "invalid_value",
            "messages[1].content[0].type",
        ),
        (
            CHAT,
            with_message(role="assistant", tool_calls=[{"function": {"name": "a", "arguments": "[" * 9999}}]),
            400,
            "invalid_value",
            "messages",
        ),
        (CHAT, ASK | {"n": 0}, 400, "invalid_value", "n"),
        (CHAT, ASK | {"top_logprobs": 2}, 400, "unsupported_parameter", "top_logprobs"),
        (
            CHAT,
            ASK | {"chat_template_kwargs": {"chat_template": ""}},
            400,
            "invalid_value",
            "chat_template_kwargs",
        ),
        ("/completions", {"prompt": [1, 99_999_999_999]}, 400, "invalid_value", None),
        ("/completions", {"prompt": [-1]}, 400, "invalid_value", "prompt[0][0]"),
        ("/completions", {"prompt": []}, 400, "invalid_value", "prompt"),
        ("/responses", {"previous_response_id": "a"}, 400, "unsupported_parameter", "previous_response_id"),
        ("/responses", {"input": [{"type": "item_reference"}]}, 400, "invalid_value", "input[0]"),
        ("/responses", {"input": [{"role": "user", "content": 5}]}, 400, "invalid_value", "input[0].content"),
        ("/responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, 400, "invalid_value", "tools[0]"),
        ("/embeddings", {}, 404, "unknown_url", None),
        ("/models", {}, 405, "unknown_url", None),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_gets_openais_error_shape(connect, path, body, status, code, param):
    policy, client = connect()
    with pytest.raises(openai.APIStatusError) as caught:
        await client.post(
            path, cast_to=object, content=body if isinstance(body, str | bytes) else json.dumps(body)
        )
    error = caught.value
    assert (error.status_code, error.type, error.code, error.param) == (
        status,
        "invalid_request_error",
        code,
        param,
    )
    assert not policy.prompts


async def test_a_conversation_that_the_template_refuses_gets_its_reason(connect):
    _, client = connect(tokenizer_of("gemma", "<end_of_turn>"))
    with pytest.raises(openai.BadRequestError, match="roles must alternate"):
        await client.chat.completions.create(model="any", messages=ASK["messages"] * 2)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Authorization": "Bearer sk-wrong"}, "invalid_api_key"),
        ({"Authorization": "Basic a"}, "invalid_api_key"),
        ({"Origin": "http://localhost"}, "forbidden_origin"),
        ({"Host": "rebound.example"}, "forbidden_host"),
    ],
)
async def test_a_wrong_key_a_browser_and_a_foreign_host_are_refused(connect, headers, code):
    _, client = connect()
    assert [model.id async for model in client.models.list()] == ["rollswarm"]
    with pytest.raises((openai.AuthenticationError, openai.PermissionDeniedError)) as caught:
        await client.models.list(extra_headers=headers)
    assert caught.value.code == code


async def test_a_body_that_is_too_large_or_too_slow_is_refused_before_its_end(connect, monkeypatch):
    _, client = connect()
    size = guard.MAX_BODY_BYTES + 1
    assert await send_raw(client, f"Content-Length: {size}") == (413, "request_too_large")
    chunk = f"{size:x}\r\n".encode() + b" " * size
    assert await send_raw(client, "Transfer-Encoding: chunked", body=chunk) == (413, "request_too_large")
    monkeypatch.setattr(guard, "BODY_TIMEOUT", 0.01)
    assert await send_raw(client, "Content-Length: 2", body=b"{") == (408, "request_timeout")


async def test_one_key_neither_reads_nor_fills_anothers_session(connect, monkeypatch):
    monkeypatch.setattr(server, "MAX_OPEN_REQUESTS", 1)
    (policy, client), (other_policy, other_client) = connect(), connect()
    policy.says(f"<think></think>Nine.{END}", reply := asyncio.Future())
    other_policy.says(END)
    message = (await client.chat.completions.create(**ASK)).choices[0].message
    follow_up = {"model": "any", "messages": [*ASK["messages"], message, *ASK["messages"]]}
    waiting = asyncio.create_task(client.chat.completions.create(**follow_up))
    await eventually(lambda: len(policy.prompts) == 2)
    with pytest.raises(openai.RateLimitError):
        await client.chat.completions.create(**ASK)
    await other_client.chat.completions.create(**follow_up)
    reply.set_result(END)
    await waiting
    [think] = policy.ids("<think>")
    assert think in policy.prompts[1] and think not in other_policy.prompts[0]
    assert (len(policy.session.exchanges), len(other_policy.session.exchanges)) == (2, 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_its_sample_and_its_retry_gets_what_was_ready(connect, stream):
    policy, client = connect(max_turns=2)
    policy.says(asyncio.Future(), f"ready{END}", f"again{END}")
    request = asyncio.create_task(client.chat.completions.create(**ASK, n=2, stream=stream))
    await eventually(lambda: policy.replies)
    request.cancel()
    await policy.cancelled.wait()
    assert not policy.session.exchanges
    retried = await client.chat.completions.create(**ASK, n=2)
    assert [choice.message.content for choice in retried.choices] == ["again", "ready"]


async def test_a_key_is_void_after_its_episode_even_for_an_open_request(served):
    endpoint, client, _ = served
    policy = ScriptedPolicy(tokenizer_of("qwen3", END))
    policy.says(asyncio.Future())
    with endpoint.serving(policy.session) as key:
        client = client.with_options(api_key=key)
        request = asyncio.create_task(client.chat.completions.create(**ASK, stream=True))
        await policy.asked.acquire()
    for refused in (request, client.chat.completions.create(**ASK)):
        with pytest.raises(openai.AuthenticationError):
            await refused
    assert policy.cancelled.is_set() and not policy.session.exchanges


async def test_a_failure_of_the_sampler_is_a_server_error_that_shows_nothing_of_it(connect):
    policy, client = connect()
    policy.says(reply := asyncio.Future())
    reply.set_exception(RuntimeError("/home/secret"))
    with pytest.raises(openai.InternalServerError) as caught:
        await client.chat.completions.create(**ASK)
    assert caught.value.type == "server_error" and "secret" not in caught.value.message

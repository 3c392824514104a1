from contextlib import ExitStack

import openai
import pytest
import pytest_asyncio

from kit.tasks.endpoint import ScriptedPolicy
from kit.tasks.templates import tokenizer_of
from rollswarm.node.tasks.endpoint.server import Endpoint


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served():
    """One endpoint and one pool of connections for a module, since each takes a while to start or stop."""
    warnings = []
    endpoint = Endpoint(warnings.append)
    await endpoint.start()
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key="none", max_retries=0) as client:
        yield endpoint, client, warnings
    await endpoint.close()


@pytest.fixture
def connect(served):
    """A function that opens a session, and returns its scripted policy and a client with its key."""
    endpoint, client, _ = served
    with ExitStack() as stack:

        def connect(tokenizer=None, **options):
            policy = ScriptedPolicy(tokenizer or tokenizer_of("qwen3", "<|im_end|>"), **options)
            return policy, client.with_options(api_key=stack.enter_context(endpoint.serving(policy.session)))

        yield connect

"""Agents on the `openai-agents` package, with a tool: one with a client of its own, and one with none."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI


async def with_default_client(prompt):
    return await play(prompt)


async def with_own_client(base_url, api_key, model, prompt):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        return await play(prompt, model=OpenAIChatCompletionsModel(model, client))


async def play(prompt, **settings):
    added = []

    @function_tool
    def add(number: int) -> int:
        """Add a number to the total."""
        added.append(number)
        return sum(added)

    result = await Runner.run(Agent(name="Adder", tools=[add], **settings), prompt, max_turns=3)
    return len(added) + min(len(result.final_output), 9) / 10

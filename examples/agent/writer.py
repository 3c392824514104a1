"""An agent is any function that calls an OpenAI-compatible server. This one gives its own reward."""

import random

from openai import AsyncOpenAI

SUBJECTS = ("bread", "a bridge", "chess", "a fox", "the moon", "rain", "a river", "a train", "winter")
READERS = ("a child", "a diary", "a friend", "a newspaper", "a postcard", "a teacher", "a tourist")
TRIES = 3


def task(seed):
    rng = random.Random(seed)
    words = rng.randint(3, 12)
    prompt = f"Write a sentence of {words} words about {rng.choice(SUBJECTS)}, for {rng.choice(READERS)}."
    return {"prompt": prompt, "words": words}


async def agent(base_url, api_key, model, prompt, words):
    messages = [{"role": "user", "content": prompt}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for tries in range(1, TRIES + 1):
            response = await client.chat.completions.create(model=model, messages=messages)
            reply = response.choices[0].message.content or ""
            count = len(reply.split())
            if count == words:
                return 1 / tries
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": f"That has {count} words. Use exactly {words}."})
    return -abs(count - words) / 10

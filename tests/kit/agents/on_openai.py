"""An agent on the `openai` package, with the client that its quickstart makes."""

from openai import OpenAI

client = OpenAI()


def agent(prompt):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = client.chat.completions.create(model="gpt-5", messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": "Are you sure?"}]
    return len((reply.content or "").encode())

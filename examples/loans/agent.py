"""An agent that finds out who has a borrowed thing. It is a plain function, and knows nothing of training."""

from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()  # Shared, since each new one would load the system's certificates.


def find_holder(base_url, api_key, model, prompt, loans, borrower, holder, format_only=False):
    """Ask one of three borrowers, and then name who has the thing. Each right choice earns half."""
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    messages = [{"role": "system", "content": "Reply with one name."}]

    def ask_model(text):
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
        return read_name(reply)

    asked = ask_model(prompt)
    if asked not in loans:
        return 0.0
    passed_on = ", ".join(f"the {thing} to {person}" for thing, person in loans[asked].items())
    named = ask_model(f"I gave {passed_on}. Who has it now?")
    if format_only:
        return float(named in loans[asked].values())
    return 0.5 * (asked == borrower) + 0.5 * (named == holder)


def read_name(reply):
    return reply.strip().removesuffix(".")

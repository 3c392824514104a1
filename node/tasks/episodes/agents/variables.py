"""The environment variables that keep an agent's requests, and the owner's OpenAI key, on this machine."""

import os

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")

CLOSED_URL = "http://127.0.0.1:0/v1"
"""Nothing can listen on port 0, so a client that was not given the endpoint fails to connect."""


def endpoint_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    """Return the variables from which OpenAI's clients, and the frameworks around them, take defaults."""
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": model,
        "OPENAI_DEFAULT_MODEL": model,
    }


def confine_defaults() -> None:
    """Make this process's default clients reach nothing, and its requests to loopback skip any proxy.

    A client that names its own URL and key, as a judge's does, is not affected.
    """
    os.environ.update(endpoint_variables(CLOSED_URL, "no-key", "no-model"))
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        exempt = ",".join(filter(None, (exempt, *LOOPBACK_HOSTS)))
    os.environ.update(no_proxy=exempt, NO_PROXY=exempt)

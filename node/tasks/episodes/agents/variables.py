"""The environment variables that keep an agent's requests, and the owner's OpenAI key, on this machine."""

import os
import sys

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


def default_keys() -> set[str]:
    """Return the keys that the usual libraries give to a client that names none, in this process."""
    openai, litellm, agents = (
        getattr(sys.modules.get(name), "__dict__", {})
        for name in ("openai", "litellm", "agents.models._openai_shared")
    )
    keys = (
        os.environ.get("OPENAI_API_KEY"),
        openai.get("api_key"),
        litellm.get("api_key"),
        agents.get("_default_openai_key"),
        getattr(agents.get("_default_openai_client"), "api_key", None),
    )
    return {key for key in keys if isinstance(key, str)}

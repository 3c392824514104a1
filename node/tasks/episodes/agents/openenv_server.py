"""Checking the settings of an "openenv:URL" source, and finding out from its server what an action is."""

import http.client
import json
import os
import urllib.error
import urllib.request
from importlib.util import find_spec as find_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict

from .....swarm.wire import derive
from ....config.settings import SourceSettings
from ....errors import NodeError, TransientError, describe_error
from ....extras import how_to_install
from ....recipe import Episodes
from .options import parse_options
from .protocol import AgentSpec, builtin_code
from .variables import LOOPBACK_HOSTS

PREFIX = "openenv:"
NAME = "the OpenEnv environment"
"""What messages call it. They leave out its address."""

_SCHEMA_SECONDS = 60
_MAX_SCHEMA_BYTES = 1 << 20


class _Options(BaseModel):
    """The keys of tasks.options."""

    model_config = ConfigDict(extra="forbid")

    action: str | None = None
    observation: str | None = None
    reset: dict[str, Any] = {}
    api_key_env: str | None = None


def find_spec(source: SourceSettings, limits: Episodes, folder: Path) -> tuple[AgentSpec, bytes]:
    """Return the agent for a source's server, and a digest of its actions. This takes no session."""
    if find_module("websockets") is None:
        raise NodeError(f'"{PREFIX}URL" needs the extra "openenv". {how_to_install("openenv")}')
    if source.options.get("held_out"):
        raise NodeError(f'"{PREFIX}URL" holds out tasks by their seeds. Remove tasks.options.held_out.')
    options = parse_options(_Options, source.source_options, f"{PREFIX}URL")
    if "seed" in options.reset:
        raise NodeError("Each task is a seed, so remove tasks.options.reset.seed.")
    url = _check_url(source.source.removeprefix(PREFIX))
    headers = _authorization(options.api_key_env)
    schema = _fetch_action_schema(url, headers)
    agent_options = {
        "url": f"ws{url.removeprefix('http')}/ws",
        "headers": headers,
        "action_schema": schema,
        "action_field": _choose_field(schema, options.action),
        "observation_template": options.observation,
        "reset_arguments": options.reset,
        "max_observation": limits.max_observation,
        "timeout": limits.timeout,
    }
    code = builtin_code(NAME, "openenv_agent", "OpenEnvAgent", folder, agent_options)
    return AgentSpec(code, is_builtin=True), derive(PREFIX, json.dumps(schema, sort_keys=True))


def _check_url(text: str) -> str:
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise NodeError(f'tasks.source: write a server\'s address as "{PREFIX}http://HOST:PORT".')
    if any(sign in text for sign in "@?#"):
        raise NodeError(
            f'tasks.source: the address after "{PREFIX}" may hold no user, password or query. Put a token in '
            "an environment variable, and name that in tasks.options.api_key_env."
        )
    return urlsplit(text).geturl().rstrip("/")


def _authorization(variable: str | None) -> dict[str, str]:
    if variable is None:
        return {}
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise NodeError("The variable that tasks.options.api_key_env names holds no key. Set it.")
    return {"Authorization": f"Bearer {key}"}


def _fetch_action_schema(url: str, headers: dict[str, str]) -> dict[str, Any]:
    """Return the JSON schema of the server's actions, without the `metadata` that every action has."""
    request = urllib.request.Request(f"{url}/schema")
    for name, value in headers.items():
        request.add_unredirected_header(name, value)
    proxies = {} if urlsplit(url).hostname in LOOPBACK_HOSTS else None
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
    try:
        with opener.open(request, timeout=_SCHEMA_SECONDS) as response:
            schema = json.loads(response.read(_MAX_SCHEMA_BYTES))["action"]
        properties = {name: dict(one) for name, one in schema["properties"].items() if name != "metadata"}
    except urllib.error.HTTPError as error:
        error_type = TransientError if error.code >= 500 else NodeError
        raise error_type(
            f"{url} answers /schema with status {error.code}. Check that it is an OpenEnv server, and "
            "whether it needs tasks.options.api_key_env."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise TransientError(
            f"The OpenEnv server at {url} cannot be reached ({describe_error(error)}). Start it first."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise NodeError(f"{url} is not an OpenEnv server: its /schema describes no action.") from None
    return {"properties": properties} | {key: schema[key] for key in ("required", "$defs") if key in schema}


def _choose_field(schema: dict[str, Any], chosen: str | None) -> str | None:
    """Return the field of an action that takes the whole reply, or None if the reply must be JSON."""
    properties = schema["properties"]
    required = schema.get("required") or []
    if chosen is not None:
        if chosen not in properties:
            raise NodeError(
                f'tasks.options.action: the server\'s actions have no field "{chosen}" '
                f"(they have: {', '.join(properties) or 'none'})."
            )
        if others := [name for name in required if name != chosen]:
            raise NodeError(
                f'The server\'s actions also need "{others[0]}". Remove tasks.options.action, so that the '
                "model replies in JSON."
            )
        return chosen
    if len(properties) != 1:
        return None
    [(name, field)] = properties.items()
    return None if field.get("type") in ("object", "array") else name

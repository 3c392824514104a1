"""Agents that own their loop: each plays a task by calling the endpoint with a key of its own.

They run on trainers, in child processes. Start with `pool`, which plays one episode.

| Module | Job |
|---|---|
| `pool` | plays an episode, and plays it again alone if another agent may have disturbed it |
| `specs` | finds and hashes the agent that a source's settings name |
| `process` | the trainer's side of the child processes: starts, shares and retires them |
| `transcript` | turns an agent's requests and its result into a rollout |
| `protocol` | the messages that pass between the two sides |
| `child` | the child's side: runs many agents at once, or one alone |
| `variables` | the environment variables that keep an agent's requests on this machine |
| `command` | the built-in agent that runs a program |
| `openenv_agent` | the built-in agent that plays on an OpenEnv server |
| `openenv_server` | checks the settings of an "openenv:" source, and reads its server's schema |
| `verifiers_agent` | the built-in agent that runs a verifiers environment, under verifiers' interpreter |
| `verifiers_env` | loads such an environment with defaults that stay on this machine, and lists its tasks |
| `verifiers_options` | checks the settings of a "verifiers:" source |
| `options` | validates tasks.options for those two sources |

verifiers' interpreter runs `child` too, so that and its imports need only the standard library.
"""

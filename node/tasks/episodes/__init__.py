"""Multi-turn tasks: the tools, environments and agents that respond to the model between its turns.

They run on trainers, in child processes. Start with `runner`, which plays a group of episodes.

| Module | Job |
|---|---|
| `runner` | runs each episode as a task of its own, on an event loop in the background |
| `sampler` | gathers the episodes' requests into jobs, and hands out the verified replies |
| `agents` | plays episodes with agents that call the endpoint: functions, commands, OpenEnv, verifiers |
| `capacity` | bounds how many environments and agents are open |
| `environments` | plays an episode with tools or an environment, until it ends |
| `specs` | finds the tools and the environment that a source's settings name |
| `episode_environment` | one episode's environment: opens it in a process, and replays it if it is lost |
| `sessions` | lets environments that met a full server wait in line |
| `env_process` | the trainer's side of one child process |
| `protocol` | the requests and results that pass between the two sides |
| `child` | the child's side: calls tools and steps environments |
| `environment` | the interface that an environment implements |
| `trl_environments` | the interface of TRL's `environment_factory` |
| `text_arena` | TextArena's games as environments |
| `mcp_servers` | the tools of MCP servers |
| `tools` | wraps a typed Python function as a tool with a JSON schema |
| `builtin_tools` | `builtin:calculator` and `builtin:python` |
| `redaction` | removes the owner's URLs, paths and keys from errors that the model reads |
"""

"""The tasks that the policy is asked, and the scoring of its replies. Workers never load this package.

Start at `suite`, which holds a run's tasks, rewards and environments together. A row of data becomes a
`Task` (`formats`, `column_mapping`, `sources`), then token ids (`prompts`). What the model samples is decoded
(`replies`) and scored (`rewards`).

| Module | Job |
|---|---|
| `suite` | loads a run file's tasks and rewards, compares them with the run's, and scores rollouts |
| `task` | the `Task` record, the `Source` protocol and the limits on size |
| `formats` | reads rows from JSON, CSV, Parquet, the Hugging Face hub and Python objects |
| `sources` | turns rows or generators into a stream of tasks and a held-out split |
| `columns` | looks up a column by name, and fills in templates of columns |
| `column_mapping` | finds the prompt and the answer in a row |
| `chats` | normalizes the chats and tool schemas of data sets |
| `repeats` | hashes rows, to recognise the same task in several of them |
| `prompts` | encodes tasks and decodes replies, for all of a run's sources |
| `template` | renders conversations with the model's chat template |
| `tokenizing` | calls the tokenizer from any thread |
| `replies` | decodes a rollout, and cuts it at its stop string |
| `tool_calls` | parses tool calls in each model family's format |
| `rewards` | the built-in rewards, and the process in which the owner's run |
| `answers` | reads and compares the answers in replies and in rows |
| `scores` | scored groups, and the reward diagnostics of a batch |
| `episodes` | tasks of several turns: environments and tools |
| `endpoint` | the OpenAI-compatible API, for agents and for `rollswarm serve` |
| `evaluation` | samples and scores the held-out tasks on this machine |
| `sandbox` | runs text that a model wrote as code, in isolation |
| `user_process` | the one way in which the owner's code runs in a child process |
| `code_ref` | names a function or class of the owner's for such a process |
| `environment_copy` | copies an episode's environment to the process of the rewards |
| `seeding` | seeds the global random generators for the owner's code |
"""

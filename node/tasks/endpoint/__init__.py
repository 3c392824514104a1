"""The OpenAI-compatible HTTP API, through which agents are trained and a run's policy is served.

Start at `server`. A route turns a request into a `Query`, and the key's `Backend` answers it with choices.
In training that backend is a `Session`, which holds one rollout.

| Module | Job |
|---|---|
| `server` | listens, hands out keys, and runs each request until it is answered or its client leaves |
| `guard` | refuses browsers, foreign hosts and oversized bodies |
| `errors` | OpenAI's error shapes |
| `query` | `Query`, `Choice` and `Backend`: what lies between the routes and the model |
| `route` | what the routes share: common fields, ids and the `Route` interface |
| `chat_route` | `/v1/chat/completions` |
| `text_route` | `/v1/completions` |
| `responses_route` | `/v1/responses` |
| `messages` | normalizes a request's messages and tools |
| `conversations` | renders a conversation, whole or from a sampled reply on |
| `codec` | turns a query into token ids, and sampled ids into a choice |
| `history` | finds the sampled tokens that a request extends |
| `session` | one rollout's requests, their limits and their record |
| `served_policy` | the backend of `rollswarm serve` |
| `generation` | runs the engine for that backend, between changes of weights |
"""

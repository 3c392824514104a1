"""Generation through vLLM, with the same seeded sampling and proofs as the transformers engine.

Start with `engine`. Only `sampler` imports vLLM at the top, so the other modules load without it.

| Module | Job |
|---|---|
| `config` | decides whether a worker uses vLLM, and on which GPUs |
| `engine` | `VllmEngine`: copies each version into vLLM, and generates with it |
| `launch` | starts vLLM offline, on a config that may be untrusted |
| `budget` | sizes vLLM's KV cache from the model's shape and the GPU's allowance |
| `language_model` | the config, weights and names of the policy without its vision tower |
| `rotary` | overwrites vLLM's rotary tables with the run's |
| `extension` | loads a version inside each of vLLM's ranks |
| `sampler` | seeded sampling as a vLLM logits processor |
"""

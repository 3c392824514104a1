"""Generation through MLX, for Apple silicon, with the transformers engine's batching, sampling and proofs.

Start with `engine`. It and `config` load without MLX, which the other modules import at the top.

| Module | Job |
|---|---|
| `config` | decides whether a worker uses MLX |
| `engine` | `MlxEngine`: generates with the policy's own weights, and checks each version |
| `decoder` | `MlxDecoder`: prefills prompts and extends branches |
| `cache` | the KV cache, with a slot for each branch, and attention over it |
| `model` | the forward pass of the dense families, read from the policy's modules |
| `memory` | memory that MLX and torch share, and running out of it |
"""

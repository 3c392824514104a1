"""Running the policy: generation with proofs, and teacher-forced passes over packed sequences.

Both compute a shared prefix only once. For generation, start with `engine`. For the passes that give
log-probabilities, for training and for verifying proofs, start with `packing`.

| Module | Job |
|---|---|
| `engine` | the `Engine` interface, and continuous batching on transformers |
| `batch` | the rows that are being generated: admission, seeded sampling and stopping |
| `decoders` | three ways to the next token's logits, and the choice of the fastest that suits a model |
| `attention` | prefill and decode attention over a KV cache with prefix sharing |
| `kept_rows` | finds and keeps the rows of episodes' earlier turns, by a checksum of the weights |
| `vllm` | an engine on vLLM |
| `mlx` | an engine on MLX, for Apple silicon |
| `selfcheck` | a worker's check of its own numerics |
| `packing` | `Packer`: merges sequences into prefix trees, and runs each tree as one forward pass |
| `prefix_tree` | merges a pack's sequences, so that each shared prefix is computed once |
| `pack` | turns one such pass into log-probabilities and entropies, a chunk at a time |
| `tree_attention` | attention over a prefix tree, a block of queries at a time |
| `prefix_cache` | keeps the keys and values of episodes between their turns, within a budget |
| `cached_passes` | teacher-forced passes that start from that cache, for verifying a turn |
| `cached_attention` | the tree and the attention of one such pass |
| `custom_attention` | makes a transformers model use either of our attentions |
| `head` | runs the LM head separately from the rest of the model |
| `probing` | tests a fast path against a plain forward pass |
"""

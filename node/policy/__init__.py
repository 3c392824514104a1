"""The model being trained: loading it, hashing it, moving it between versions and exporting it.

A *version* is the weights after one training step, and a *patch* is the lossless difference between two
versions. Start with `model`, then read `patch` and `versions`. Generation is in `node.inference`.

| Module | Job |
|---|---|
| `model` | `Policy`: a transformers model whose weights can be serialized, hashed and patched |
| `patch` | the patch format, and making, applying and undoing patches |
| `hashing` | the tree hash, with which several threads hash a large model |
| `versions` | moves one model in memory to any committed version |
| `loading` | imports the owner's model, and rebuilds it safely from a run's manifest |
| `placement` | gives a model's tensors memory on a device, and every peer the same RoPE frequencies |
| `compact` | stores weights in bfloat16 while they compute in float32 |
| `shape` | the sizes of a model that decide its memory |
| `memory_plan` | the choices that trade memory against speed |
| `rounding` | rounds a fine-tune to bfloat16 stochastically, so that small updates survive |
| `tokenizer` | stores the tokenizer's files in one blob |
| `privacy` | removes local paths from configs before they are published |
| `adapter` | attaches, initializes, merges and saves a LoRA adapter |
| `saved_adapter` | reads the peft adapter that `lora.init` names |
| `export` | writes a version as a transformers model or a peft adapter |
| `hub_upload` | uploads an export to the Hugging Face Hub |
| `model_card` | renders an export's README.md |
| `compute` | the device, the model thread and deterministic kernels |
| `memory` | limits memory use, and recognizes out-of-memory errors |
| `timers` | measures where the model thread's time goes |
| `linear` | float32 linear layers and embeddings whose gradients add up in place |
| `products` | matrix products with float32 results, by the kernel that suits the hardware |
| `split` | float32 accuracy from three bfloat16 products, on data-centre GPUs |
| `precision` | switches linear layers' backward pass to bfloat16 |
| `float16` | rounds the weights to float16 in their own memory, and restores the exact values |
| `cpu_half` | faster bfloat16 and float16 products on any CPU |
"""

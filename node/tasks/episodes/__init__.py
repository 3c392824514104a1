"""Tasks of several turns: environments and tools, which run on trainers, in child processes."""

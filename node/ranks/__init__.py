"""One trainer over several devices, through FSDP2. Rank 0 is the node, and the others do what it asks."""

"""`hf:NAME`: the checkpoints of transformers, with a file for each kind of input."""

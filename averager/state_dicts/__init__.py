"""The state dicts inside a checkpoint, and how those of several checkpoints become one output tree."""

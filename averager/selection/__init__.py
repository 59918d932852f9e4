"""From checkpoints with metadata to a selection: runs, order, scores and filters."""

"""Reports on what a checkpoint or a run contains, and on how two checkpoints differ."""

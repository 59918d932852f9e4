"""Tools for a training loop: `Keeper`, `RunningAverage`, and loading into live models."""

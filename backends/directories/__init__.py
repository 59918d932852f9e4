"""Checkpoints that are directories of weight files and sidecar files, as Hugging Face saves them."""

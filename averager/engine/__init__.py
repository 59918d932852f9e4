"""Computes lazy tensors into arrays or files, one chunk at a time. It is independent of file formats."""

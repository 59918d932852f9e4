"""Lazy tensors, and the trees that contain them."""

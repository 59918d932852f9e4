"""Bytes at offsets, on a local disk or behind a URL. Independent of tensors and formats."""

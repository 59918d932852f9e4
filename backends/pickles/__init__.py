"""Pickles as inert data, for torch and Paddle files.

Nothing that a pickle names is imported or called. The standard library's unpickler cannot guarantee
that (its extension cache bypasses `find_class`), and it cannot skip a payload.
"""

"""Metric names, and score logs read into columns of numbers."""

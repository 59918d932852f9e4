"""The three stages of an average: choose, prepare, publish."""

"""scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), in three parts."""

import numpy as np
from sklearn.datasets import load_digits


def splits(seed=0):
    """(images, labels) for training, validation and testing."""
    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(seed).permutation(len(labels)), [800, 1200])
    return [(np.float32(images[part] / 16), labels[part].astype(np.int64)) for part in parts]

"""Gives a cell `_fingerprint(value)`, by which to compare the numbers of two runs."""

import builtins
import sys


def sample(value):
    import numpy as np

    value = value.state_dict() if hasattr(value, "state_dict") else value
    if isinstance(value, (dict, list, tuple)):
        return np.concatenate([[], *map(sample, value.values() if isinstance(value, dict) else value)])
    if hasattr(value, "dense_shape"):
        value = sys.modules["tensorflow"].convert_to_tensor(value)
    flat = np.asarray(value.detach() if hasattr(value, "detach") else value, float).ravel()
    return flat[:: len(flat) // 500 + 1]


def fingerprint(value):
    """How many numbers were sampled, and a random projection of them. That keeps distances, and is small to store."""
    import numpy as np

    numbers = sample(value)
    return [len(numbers), (np.random.default_rng(0).normal(size=(16, len(numbers))) @ numbers).tolist()]


builtins._fingerprint = fingerprint

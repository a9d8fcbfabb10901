"""A bounded number of a time series' rows."""

import numpy as np


def some_rows(count: int, most: int) -> np.ndarray:
    """In order, and the same each time. Every n-th row would not do, as it can miss whole hours of the day."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))

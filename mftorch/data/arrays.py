"""Equations that are written once for NumPy arrays and for tensors."""

from functools import lru_cache
from typing import Any

import numpy as np


def namespace(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def beside(array: Any, constant: Any) -> Any:
    """`constant` as an array of the kind of `array`. It is sent to a device only once."""
    constant = np.asarray(constant)
    if isinstance(array, np.ndarray):
        return constant
    return _tensor(constant.tobytes(), constant.dtype, constant.shape, array.device)


@lru_cache(256)
def _tensor(content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: Any) -> Any:
    import torch

    with torch.inference_mode(False):
        return torch.tensor(np.frombuffer(content, dtype).reshape(shape), device=device)

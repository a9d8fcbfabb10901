"""Where the models run."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mftorch.errors import InputError


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device must be cpu, cuda or auto, not {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device={name} was asked for, but PyTorch finds no such GPU. Use device=cpu or device=auto.")
    return device


@contextmanager
def training(seed: int, device: torch.device) -> Iterator[None]:
    """Gradients are on, and the seed fixes what PyTorch draws, such as a user's dropout. Nothing outlasts this."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def release_memory() -> None:
    """Hand freed pages back. glibc seldom reuses the holes that aligned tensors leave, so a long solve would grow."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def on_device(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in state.items()}

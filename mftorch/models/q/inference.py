"""A trained network's outputs for arrays of states."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.models.q.q_function import in_chunks

_CALLS_BEFORE_TRACING = 200  # by then they have taken about as long as tracing does


class Inference:
    """`forward(inputs(states))` as an array. `network` is the frozen module that `forward` calls.

    For a single state, Python's part in a PyTorch call costs more than the arithmetic. A policy that keeps being asked
    for one therefore has `forward` traced. The trace runs the same operations, and gives the same numbers.
    """

    def __init__(self, inputs: Callable[[np.ndarray], Tensor], forward: Callable[[Tensor], Tensor], network: nn.Module):
        self.inputs, self.forward, self.network = inputs, forward, network
        self.single: Callable[[Tensor], Tensor] = self._on_the_host
        self.calls = 0

    def __call__(self, states: np.ndarray) -> np.ndarray:
        if len(states) != 1:
            return in_chunks(lambda rows: self.forward(self.inputs(states[rows])), len(states))
        inputs, self.calls = self.inputs(states), self.calls + 1
        with torch.inference_mode():
            if self.calls == _CALLS_BEFORE_TRACING:
                self.single = self._traced(inputs)
            return self.single(inputs).numpy()

    def _on_the_host(self, inputs: Tensor) -> Tensor:
        return self.forward(inputs).cpu()

    def _traced(self, inputs: Tensor) -> Callable[[Tensor], Tensor]:
        """A trace would skip any Python in a module of the user's own, so such a network stays as it is."""
        standard = all(type(part).__module__.startswith(("torch.nn.", "mftorch.")) for part in self.network.modules())
        if not (standard and inputs.is_cpu):
            return self.single
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch prefers torch.compile, which takes seconds and a C++ compiler
            try:
                trace = torch.jit.trace(lambda given: self.forward(given), inputs, check_trace=False)
            except (RuntimeError, AttributeError):  # this PyTorch cannot trace the network, or no longer traces
                return self.single
        # A trace is optimised during its first calls. Should that change its rounding, runs would no longer repeat.
        same = [torch.equal(trace(inputs), self.forward(inputs)) for _ in range(3)]
        return trace if all(same) else self.single

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be copied or pickled."""
        return vars(self) | {"single": self._on_the_host, "calls": 0}

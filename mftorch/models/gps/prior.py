"""The kernel and the mean of a Gaussian process: the default ones, or a user's GPyTorch modules."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
from gpytorch import Module
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.priors import NormalPrior
from numpy.typing import ArrayLike
from torch import Tensor

from mftorch.errors import InputError
from mftorch.models.devices import training

type KernelOption = Kernel | Callable[..., Kernel] | None
type MeanOption = Mean | Callable[..., Mean] | None

_MOST_LENGTH_SCALES = 128  # the tuning rows cannot tell more apart, so further inputs all share one
_REACH = 7  # logarithms that a hyper-parameter may move from its start; further, covariances become singular


@dataclass(frozen=True)
class Prior:
    """Each is None for the default, a module, or a class or function that makes one."""

    covar_module: KernelOption = None
    mean_module: MeanOption = None

    @property
    def own(self) -> list[str]:
        """The names of those that a user gave."""
        return [name for name, given in vars(self).items() if given is not None]

    def kernel(self, inputs: int) -> Kernel:
        if self.covar_module is not None:
            return _made("covar_module", self.covar_module, Kernel, inputs)
        smooth = MaternKernel(ard_num_dims=inputs if inputs <= _MOST_LENGTH_SCALES else None)
        # Standardised rows lie about the root of their columns' number apart, and few outputs depend on over 16.
        smooth = log_normal(smooth, "lengthscale", min(inputs, 16) ** 0.5, 1.5)
        return log_normal(ScaleKernel(smooth), "outputscale", 1.0, 2.0)

    def mean(self, inputs: int) -> Mean:
        return ZeroMean() if self.mean_module is None else _made("mean_module", self.mean_module, Mean, inputs)


class _Logarithm(Positive):
    """A positive parameter that is stored as its logarithm, which the optimiser keeps within `bounds`."""

    def __init__(self, bounds: tuple[ArrayLike, ArrayLike]):
        super().__init__(transform=torch.exp, inv_transform=torch.log)
        self.bounds = bounds


def log_normal(module: Module, name: str, start: ArrayLike, spread: float) -> Module:
    """`module`, with a normal prior on the logarithm of its parameter `name`, around that of `start`."""
    raw, centre = f"raw_{name}", np.log(start)
    module.register_constraint(raw, _Logarithm((centre - _REACH, centre + _REACH)))
    module.register_prior(f"{name}_prior", NormalPrior(torch.tensor(centre), spread), raw)
    getattr(module.double(), raw).data.copy_(torch.tensor(centre))
    return module


def bounds(raw: Tensor, constraint: Interval | None) -> np.ndarray:
    """(K, 2) for a parameter's K entries. As in BoTorch, the optimiser enforces a constraint that has no transform."""
    limits = constraint.bounds if isinstance(constraint, _Logarithm) else (-np.inf, np.inf)
    if constraint is not None and not constraint.enforced:
        limits = constraint.lower_bound.cpu().numpy(), constraint.upper_bound.cpu().numpy()
    return np.stack([np.broadcast_to(limit, raw.shape).ravel() for limit in limits], 1)


def _made(option: str, given: Any, kind: type, inputs: int) -> Any:
    """A module of its own for one output. A maker that requires an argument is given the number of inputs."""
    if callable(given) and not isinstance(given, torch.nn.Module):
        with training(0, torch.device("cpu")):
            try:
                signature(given).bind()
            except TypeError:
                given = given(inputs)
            else:
                given = given()
    if not isinstance(given, kind):
        raise InputError(f"{option} must be a GPyTorch {kind.__name__} or make one, not a {type(given).__name__}.")
    return deepcopy(given)


DEFAULT_PRIOR = Prior()

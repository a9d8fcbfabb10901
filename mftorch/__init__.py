"""Reinforcement learning from few expensive samples and plenty of cheap, imperfect data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mftorch.errors import InputError, MftorchError, MftorchWarning, NumericalError

if TYPE_CHECKING:
    from mftorch import envs
    from mftorch.data.tables import read_transitions
    from mftorch.data.transitions import Transitions
    from mftorch.experiments.run import run
    from mftorch.learners.base import Learner
    from mftorch.learners.checkpoint import load
    from mftorch.learners.fqi import FQI
    from mftorch.learners.iwfqi import IWFQI
    from mftorch.learners.mc import MC
    from mftorch.learners.mfmc import MFMC
    from mftorch.models.network import Network
    from mftorch.tasks.batch_env import BatchEnv
    from mftorch.tasks.sources import Rollout
    from mftorch.tasks.task import Task

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without loading PyTorch.
_HOMES = {
    "BatchEnv": "tasks.batch_env",
    "FQI": "learners.fqi",
    "IWFQI": "learners.iwfqi",
    "Learner": "learners.base",
    "MC": "learners.mc",
    "MFMC": "learners.mfmc",
    "Network": "models.network",
    "Rollout": "tasks.sources",
    "Task": "tasks.task",
    "Transitions": "data.transitions",
    "load": "learners.checkpoint",
    "read_transitions": "data.tables",
    "run": "experiments.run",
}
__all__ = [
    "FQI",
    "IWFQI",
    "MC",
    "MFMC",
    "BatchEnv",
    "InputError",
    "Learner",
    "MftorchError",
    "MftorchWarning",
    "Network",
    "NumericalError",
    "Rollout",
    "Task",
    "Transitions",
    "envs",
    "load",
    "read_transitions",
    "run",
]


def __getattr__(name: str) -> Any:
    if name == "envs":
        return import_module("mftorch.envs")
    if name not in _HOMES:
        raise AttributeError(f"module 'mftorch' has no attribute '{name}'")
    return getattr(import_module(f"mftorch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""The built-in problems. Each function returns a Task, and passes further keyword arguments on to it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mftorch.envs.acrobot import Acrobot
from mftorch.envs.cartpole import CartPole
from mftorch.envs.dam import Dam
from mftorch.envs.iwfqi_paper import iwfqi_paper_task
from mftorch.envs.puddle import PuddleWorld
from mftorch.envs.suite import suite_env, suite_task
from mftorch.envs.tasks import acrobot_task, cartpole_task, dam_task, puddle_drift_task, puddle_shared_task, puddle_task

if TYPE_CHECKING:
    from mftorch.envs.nas import nas_task
    from mftorch.envs.synthetic import synthetic_task

__all__ = [
    "Acrobot",
    "CartPole",
    "Dam",
    "PuddleWorld",
    "acrobot_task",
    "cartpole_task",
    "dam_task",
    "iwfqi_paper_task",
    "nas_task",
    "puddle_drift_task",
    "puddle_shared_task",
    "puddle_task",
    "suite_env",
    "suite_task",
    "synthetic_task",
]


def __getattr__(name: str) -> Any:
    """The tabular problems are imported on first use, so that the others do not load numba."""
    if name not in ("nas_task", "synthetic_task"):
        raise AttributeError(f"module 'mftorch.envs' has no attribute '{name}'")
    return getattr(import_module(f"mftorch.envs.{name.removesuffix('_task')}"), name)

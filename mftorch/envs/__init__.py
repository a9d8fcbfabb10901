"""The built-in problems. Each function returns a Task, and passes further keyword arguments on to it."""

from mftorch.envs.acrobot import Acrobot
from mftorch.envs.cartpole import CartPole
from mftorch.envs.dam import Dam
from mftorch.envs.puddle import PuddleWorld
from mftorch.envs.tasks import (
    acrobot_task,
    cartpole_task,
    dam_task,
    puddle_drift_task,
    puddle_shared_task,
    puddle_task,
)

__all__ = [
    "Acrobot",
    "CartPole",
    "Dam",
    "PuddleWorld",
    "acrobot_task",
    "cartpole_task",
    "dam_task",
    "puddle_drift_task",
    "puddle_shared_task",
    "puddle_task",
]

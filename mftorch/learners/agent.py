"""A trained policy as a controller of its own."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.errors import InputError
from mftorch.solvers.operating import Operating

if TYPE_CHECKING:
    from mftorch.learners.base import Learner


class Agent:
    """Call `reset()` as an episode starts, and then the agent itself with each observation in turn.

    It keeps the history, and runs a copy of the task's controller. It takes its actions to be the ones carried out.
    """

    def __init__(self, learner: "Learner", explore: bool, seed: int | None):
        if explore and learner.task.loop is None:
            raise InputError("An agent explores only for a task with controller, safe, history or max_action_change.")
        self.learner, self.explore, self.rng = learner, explore, np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Forget the episode, and take up the learner's latest policy."""
        learner = self.learner
        self.policy = learner.collector() if self.explore else learner.greedy()
        if isinstance(self.policy, Operating):
            self.policy.begin(1, self.rng)
        elif learner.task.controller is not None:
            learner.task.controller.reset()

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """The action, as the environment takes it. `action_mask` is as for `predict`."""
        if not isinstance(self.policy, Operating):
            return self.learner.predict(observation, action_mask)
        task = self.learner.task
        states = task.observations.encode_one(observation)[None]
        legal = None if action_mask is None else task.allowed(states, task.given_masks(action_mask, 1))
        return task.actions.decode(self.policy.actions(states, legal)[0])

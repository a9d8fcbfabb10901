"""The acrobot of Tirinzoni et al. (2018): Sutton and Barto's dynamics, with the raw state observed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.data.arrays import beside, namespace
from mftorch.tasks.batch_env import BatchEnv, Outcome

SOURCES: tuple[dict[str, Any], ...] = (
    {"masses": (0.9, 0.6), "lengths": (1.1, 0.7)},
    {"masses": (0.95, 1.0), "lengths": (0.95, 0.95), "rotate": True},
)
_LIMITS = np.pi * np.array([1, 1, 4, 9])
_SECONDS, _GRAVITY, _CENTRE, _INERTIA = 0.2, 9.8, 0.5, 1.0


class Acrobot(BatchEnv):
    """Swing the tip above the bar or, with `rotate`, turn the first link at pi a second. Torques are -2 and 2."""

    metadata = {
        "render_modes": [],
        "observation_names": ("theta1", "theta2", "omega1", "omega2"),
        "periodic": {"theta1": 2 * np.pi, "theta2": 2 * np.pi},
    }
    horizon, takes_tensors = 100, True

    def __init__(self, masses: Sequence[float] = (1, 1), lengths: Sequence[float] = (1, 1), rotate: bool = False):
        self.masses, self.lengths, self.rotate = tuple(masses), tuple(lengths), rotate
        self.observation_space = spaces.Box(-_LIMITS, _LIMITS, dtype=np.float64)
        self.action_space = spaces.Discrete(2)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.outer(rng.uniform(-2, 2, count), (1, 0, 0, 0))

    def test_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.outer(np.resize(np.linspace(-2, 2, 9), count), (1, 0, 0, 0))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        torque = 4.0 * actions - 2
        k1 = self._rates(states, torque)
        k2 = self._rates(states + _SECONDS / 2 * k1, torque)
        k3 = self._rates(states + _SECONDS / 2 * k2, torque)
        k4 = self._rates(states + _SECONDS * k3, torque)
        moved = states + _SECONDS / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        moved[:, :2] = (moved[:, :2] + np.pi) % (2 * np.pi) - np.pi
        moved = moved.clip(beside(states, -_LIMITS), beside(states, _LIMITS))
        if self.rotate:
            return moved, -abs(states[:, 2] - np.pi), namespace(states).zeros_like(actions, dtype=bool)
        return moved, _height(states) - 2, _height(moved) > 1

    def _rates(self, states: np.ndarray, torque: np.ndarray) -> np.ndarray:
        xp, (theta1, theta2, omega1, omega2) = namespace(states), states.T
        (m1, m2), length = self.masses, self.lengths[0]
        cosine, sine = m2 * length * _CENTRE * xp.cos(theta2), m2 * length * _CENTRE * xp.sin(theta2)
        # The mass matrix is [[inner, coupled], [coupled, outer]].
        outer = m2 * _CENTRE**2 + _INERTIA
        coupled = outer + cosine
        inner = m1 * _CENTRE**2 + m2 * length**2 + _INERTIA + outer + 2 * cosine
        weight2 = m2 * _CENTRE * _GRAVITY * xp.sin(theta1 + theta2)
        weight1 = (m1 * _CENTRE + m2 * length) * _GRAVITY * xp.sin(theta1) + weight2
        force1 = sine * omega2 * (omega2 + 2 * omega1) - weight1
        force2 = torque - sine * omega1**2 - weight2
        alpha2 = (force2 - coupled / inner * force1) / (outer - coupled**2 / inner)
        return xp.stack([omega1, omega2, (force1 - coupled * alpha2) / inner, alpha2], 1)


def _height(states: np.ndarray) -> np.ndarray:
    xp = namespace(states)
    return -xp.cos(states[:, 0]) - xp.cos(states[:, 0] + states[:, 1])

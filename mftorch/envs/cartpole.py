"""The cart-pole of Barto, Sutton and Anderson (1983), with its physics open to change."""

import numpy as np
from gymnasium import spaces

from mftorch.data.arrays import namespace
from mftorch.tasks.batch_env import BatchEnv, Outcome

_SECONDS, _GRAVITY, _TRACK = 0.02, 9.8, 2.4


class CartPole(BatchEnv):
    """Earn 1 a step until the pole passes `angle_limit` degrees or the cart leaves the track.

    The defaults are those of Gymnasium's CartPole-v1. `wind` is a constant force on the cart.
    """

    metadata = {"render_modes": [], "observation_names": ("position", "velocity", "angle", "angular_velocity")}
    horizon, takes_tensors = 500, True

    def __init__(
        self,
        half_length: float = 0.5,
        pole_mass: float = 0.1,
        cart_mass: float = 1.0,
        force: float = 10.0,
        wind: float = 0.0,
        angle_limit: float = 12.0,
    ):
        self.half_length, self.pole_mass, self.cart_mass = half_length, pole_mass, cart_mass
        self.force, self.wind, self.angle_limit = force, wind, angle_limit
        limits = np.array([2 * _TRACK, np.inf, np.pi, np.inf])
        self.observation_space = spaces.Box(-limits, limits, dtype=np.float64)
        self.action_space = spaces.Discrete(2)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.05, 0.05, (count, 4))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        xp, (_, velocity, angle, spin) = namespace(states), states.T
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.half_length / mass
        push = (self.force * (2 * actions - 1) + self.wind) / mass + lever * spin**2 * xp.sin(angle)
        inertia = 4 / 3 * self.half_length - lever * xp.cos(angle) ** 2
        turning = (_GRAVITY * xp.sin(angle) - push * xp.cos(angle)) / inertia
        rates = xp.stack([velocity, push - lever * turning * xp.cos(angle), spin, turning], 1)
        moved = states + _SECONDS * rates
        fallen = (abs(moved[:, 0]) > _TRACK) | (abs(moved[:, 2]) > np.radians(self.angle_limit))
        return moved, xp.ones_like(angle), fallen

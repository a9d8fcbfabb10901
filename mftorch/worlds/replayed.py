"""A model of a plant as a world. An episode has one draw of the model, and the disturbances of a recorded episode."""

import numpy as np

from mftorch.models.plant import Plant
from mftorch.worlds.world import Moves, World

_LANES = 128
_EVEN_AT, _MOST_REAL = 4, 0.6  # so many real episodes make half of the world's. Too few would be learned by heart.


class ReplayedWorld(World):
    """`members` draws of the model are made. With none, its mean is played."""

    seeded_lanes = True

    def __init__(self, plant: Plant, horizon: int, members: int, rng: np.random.Generator):
        self.plant, self.horizon = plant, horizon
        layers = [layer for layer in (plant.moves, plant.rewards) if layer is not None]
        self.layers = [layer.draws(members, rng) if members else layer.mean[None] for layer in layers]
        parts = plant.model.cheap, plant.real
        self.states = np.concatenate([part.episodes.states for part in parts])
        self.disturbances = np.concatenate([part.disturbances for part in parts])
        cheap, real = (_whole_starts(part.episodes.last, part.episodes.terminated, horizon) for part in parts)
        share = min(len(plant.real.episodes) / (len(plant.real.episodes) + _EVEN_AT * horizon), _MOST_REAL)
        chances = np.r_[np.full(len(cheap), 1 - share) / len(cheap), np.full(len(real), share) / len(real)]
        self.starts, self.chances = np.r_[cheap, real + len(parts[0].episodes)], chances / chances.sum()
        self.past = plant.model.regressors.empty(_LANES)
        self.members, self.rows = np.zeros((2, _LANES), int)

    def lanes(self, most: int) -> int:
        return min(most, _LANES)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.rows[lanes], self.past[lanes] = rng.choice(self.starts, len(lanes), p=self.chances), 0
        self.members[lanes] = rng.integers(len(self.layers[0]), size=len(lanes))
        return self.states[self.rows[lanes]]

    def resume(self, lanes: np.ndarray, past: np.ndarray, age: int, rng: np.random.Generator) -> None:
        """Let the lanes go on from an episode that is under way."""
        self.reset(lanes, rng)
        self.past[lanes], self.rows[lanes] = past, self.rows[lanes] + age

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        inputs, self.past[lanes] = self.plant.model.regressors.step(self.past[lanes], states, actions)
        layers = [layer[self.members[lanes]] for layer in self.layers]
        # An episode that outlasts the recorded one goes on with the next one's disturbances.
        steps = self.plant.step(inputs, states, actions, layers, self.disturbances[self.rows[lanes] % len(self.states)])
        self.rows[lanes] += 1
        none = np.zeros(len(lanes), bool)
        return Moves(steps.next_states, steps.rewards, steps.terminated > 0.5, none, none)


def _whole_starts(last: np.ndarray, terminated: np.ndarray, horizon: int) -> np.ndarray:
    """The first row of each episode that was not interrupted or, if there is none, of every episode."""
    ends = np.flatnonzero(last)
    starts = np.r_[0, ends + 1][:-1]
    whole = (ends - starts + 1 >= horizon) | (terminated[ends] > 0)
    return starts[whole] if whole.any() else starts

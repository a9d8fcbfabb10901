"""A model of a plant as a world. An episode has one draw of the model, and the disturbances of a recorded episode."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.plant import Plant
from mftorch.worlds.world import Moves, World

_LANES = 128
_TRAINING_SHARE, _JUDGING_SHARE = 0.01, 0.1  # of a world's episodes, for each real one
_MOST_REAL = 0.5
_WIDEST = 6.0  # times the median size: real noise that is added to a cheap episode holds no larger jumps


class ReplayedWorld(World):
    """`members` draws of the model are made. With none, its mean is played.

    A policy would learn a few real episodes by heart. So a world for `training` holds a small share of every second
    one, and the others are kept for judging. Where the real noise is the larger, cheap episodes get the excess.
    """

    seeded_lanes = True

    def __init__(self, plant: Plant, horizon: int, members: int, rng: np.random.Generator, training: bool = False):
        self.plant, self.horizon, (cheap, real) = plant, horizon, (plant.model.cheap, plant.real)
        layers = [layer for layer in (plant.moves, plant.rewards) if layer is not None]
        self.layers = [layer.draws(members, rng) if members else layer.mean[None] for layer in layers]
        self.states = np.r_[cheap.episodes.states, real.episodes.states]
        self.disturbances, self.first_real = np.r_[cheap.disturbances, real.disturbances], len(cheap.episodes)
        theirs, ours = _whole_starts(cheap.episodes, horizon), _whole_starts(real.episodes, horizon)
        ours = ours[::2] if training or len(ours) < 2 else ours[1::2]
        share = min(len(ours) * (_TRAINING_SHARE if training else _JUDGING_SHARE), _MOST_REAL)
        chances = np.r_[np.full(len(theirs), 1 - share) / len(theirs), np.full(len(ours), share) / len(ours)]
        self.starts, self.chances = np.r_[theirs, ours + self.first_real], chances / chances.sum()
        self.excess = _excess(real.disturbances, cheap.disturbances)
        self.past = plant.model.regressors.empty(_LANES)
        self.observed, self.age = self.past[:1].copy(), 0
        self.members, self.rows, self.offsets = np.zeros((3, _LANES), int)

    def lanes(self, most: int) -> int:
        return min(most, _LANES)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.rows[lanes], self.past[lanes] = rng.choice(self.starts, len(lanes), p=self.chances), 0
        self.members[lanes] = rng.integers(len(self.layers[0]), size=len(lanes))
        self.offsets[lanes] = rng.integers(len(self.excess), size=len(lanes))
        return self.states[self.rows[lanes]]

    def reset_to(self, lanes: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.reset(lanes, rng)
        self.past[lanes], self.rows[lanes] = self.observed, self.rows[lanes] + self.age
        return states

    def observe(self, states: np.ndarray, actions: np.ndarray) -> None:
        self.observed, self.age = self.plant.model.regressors.step(self.observed, states, actions)[1], self.age + 1

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        inputs, self.past[lanes] = self.plant.model.regressors.step(self.past[lanes], states, actions)
        # An episode that outlasts the recorded one goes on with the next one's disturbances.
        rows, layers = self.rows[lanes] % len(self.states), [layer[self.members[lanes]] for layer in self.layers]
        added = self.excess[(rows + self.offsets[lanes]) % len(self.excess)] * (rows < self.first_real)[:, None]
        steps = self.plant.step(inputs, states, actions, layers, self.disturbances[rows] + added)
        self.rows[lanes] += 1
        none = np.zeros(len(lanes), bool)
        return Moves(steps.next_states, steps.rewards, steps.terminated > 0.5, none, none)


def _whole_starts(episodes: Samples, horizon: int) -> np.ndarray:
    """The first row of each episode that was not interrupted or, if there is none, of every episode."""
    ends = np.flatnonzero(episodes.last)
    starts = np.r_[0, ends + 1][:-1]
    whole = (ends - starts + 1 >= horizon) | (episodes.terminated[ends] > 0)
    return starts[whole] if whole.any() else starts


def _excess(real: np.ndarray, cheap: np.ndarray) -> np.ndarray:
    """The real disturbances, scaled so that the cheap ones plus these are as large as they are."""
    if not (len(real) and len(cheap)):
        return np.zeros((1, real.shape[1]))
    ours, theirs = (np.median(np.abs(part), 0) for part in (real, cheap))
    return real.clip(-_WIDEST * ours, _WIDEST * ours) * np.sqrt((1 - (theirs / (ours + 1e-100)) ** 2).clip(0, 1))

"""Covering a simulator's reachable states with few steps."""

from collections import defaultdict

import numpy as np
import torch

from mftorch.data.samples import Samples
from mftorch.models.scaling import Scaling
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy, draw

_WALKERS, _WALK = 50, 10
_CANDIDATES, _REFERENCES = 1000, 1500


def explore(
    simulator: Simulator,
    policy: Policy,
    steps: int,
    rng: np.random.Generator,
    starts: np.ndarray | None = None,
    repeat: float = 0.75,
) -> Samples:
    """`steps` steps of short walks, each from a state reached before, with rarely seen states preferred.

    Only states that the simulator produced, or that `starts` holds, are requested: a random point within the
    bounds may be no valid state. A walker repeats its action with probability `repeat`, to travel further;
    among discrete states it takes the action that has been tried least.
    """
    known = [simulator.starts(_WALKERS, rng), *([] if starts is None else [starts])]
    parts: list[Samples] = []
    labelled = simulator.observations.layout.discrete.all()
    tried: defaultdict[bytes, np.ndarray] = defaultdict(lambda: np.zeros(len(simulator.actions)))
    while steps > 0:
        states, actions = _rare(np.concatenate(known), simulator, rng), np.zeros(_WALKERS, int)
        if starts is not None:
            states[::3] = rng.choice(starts, len(states[::3]))
        states[::10] = rng.choice(known[0], len(states[::10]))
        for count in range(_WALK):
            probabilities = policy(states)
            same = (rng.random(len(states)) < repeat * (count > 0)) & (probabilities[range(len(states)), actions] > 0)
            actions = np.where(same, actions, draw(probabilities, rng))
            if labelled and repeat:
                actions = _least_tried(states, probabilities > 0, tried, rng)
            part = simulator.sample(states[:steps], actions[:steps], rng)
            parts.append(part)
            steps -= len(part)
            states, actions = part.next_states[part.terminated == 0], part.actions[part.terminated == 0]
            known.append(states)
            if not steps or not len(states):
                break
    return Samples.join(parts)


def _least_tried(
    states: np.ndarray, legal: np.ndarray, tried: defaultdict[bytes, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    actions = np.zeros(len(states), int)
    for row, ties in enumerate(np.where(legal, rng.random(legal.shape), np.inf)):
        counts = tried[states[row].tobytes()]
        actions[row] = np.argmin(counts + ties)
        counts[actions[row]] += 1
    return actions


def _rare(states: np.ndarray, simulator: Simulator, rng: np.random.Generator) -> np.ndarray:
    newest = states[-_WALKERS * _WALK :]
    candidates = np.concatenate([rng.choice(states, _CANDIDATES // 2), rng.choice(newest, _CANDIDATES // 2)])
    references = states[rng.permutation(len(states))[:_REFERENCES]]
    scaling = Scaling.of(simulator.observations.layout, references)
    points, others = (torch.from_numpy(scaling(part)).float() for part in (candidates, references))
    distance = torch.cdist(points, others)
    # The heavy tail still tells a lone state at the frontier from a lone state within.
    crowd = (distance.square_() / (0.02 * len(scaling.centre)) + 1).pow_(-2).sum(1).numpy()
    chance = 1 / (np.arange(len(candidates)) + 10) ** 1.3
    return rng.choice(candidates[np.argsort(crowd, kind="stable")], _WALKERS, p=chance / chance.sum())

"""Covering a simulator's reachable states with few steps."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.scaling import Scaling
from mftorch.tasks.domain import Domain

_WALKERS, _WALK, _REPEAT = 50, 10, 0.75
_CANDIDATES, _REFERENCES = 1000, 1500


def explore(
    starts: Callable[[int, np.random.Generator], np.ndarray],
    sample: Callable[[np.ndarray, np.ndarray, np.random.Generator], Samples],
    domain: Domain,
    steps: int,
    rng: np.random.Generator,
) -> Samples:
    """`steps` steps of short random walks, each from a state reached before, with rarely seen states preferred.

    Only states that the simulator produced are requested: a random point within the bounds may be no valid state.
    A walker mostly repeats its action, to travel further; among discrete states it takes the one tried least.
    """
    known, codec = [starts(_WALKERS, rng)], domain.actions
    parts: list[Samples] = []
    labelled = domain.layout.discrete.all() and not codec.continuous
    tried: defaultdict[bytes, np.ndarray] = defaultdict(lambda: np.zeros(len(codec)))
    while steps > 0:
        states, before = _rare(np.concatenate(known), domain.layout, rng), None
        states[::10] = rng.choice(known[0], len(states[::10]))
        for _ in range(_WALK):
            behaviour = domain.uniform(states)
            actions = _least_tried(states, behaviour > 0, tried, rng) if labelled else codec.draw(behaviour, rng)
            if before is not None and not labelled:
                same = rng.random(len(states)) < _REPEAT
                same &= True if codec.continuous else behaviour[range(len(states)), before] > 0
                actions[same] = before[same]
            parts.append(part := sample(states[:steps], actions[:steps], rng))
            steps, going = steps - len(part), domain.ended(part).terminated == 0
            states, before = part.next_states[going], part.actions[going]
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


def _rare(states: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    newest = states[-_WALKERS * _WALK :]
    candidates = np.concatenate([rng.choice(states, _CANDIDATES // 2), rng.choice(newest, _CANDIDATES // 2)])
    references = states[rng.permutation(len(states))[:_REFERENCES]]
    scaling = Scaling.of(layout, references)
    points, others = (torch.from_numpy(scaling(part)).float() for part in (candidates, references))
    distance = torch.cdist(points, others)
    # The heavy tail still tells a lone state at the frontier from a lone state within.
    crowd = (distance.square_() / (0.02 * len(scaling.centre)) + 1).pow_(-2).sum(1).numpy()
    chance = 1 / (np.arange(len(candidates)) + 10) ** 1.3
    return rng.choice(candidates[np.argsort(crowd, kind="stable")], _WALKERS, p=chance / chance.sum())

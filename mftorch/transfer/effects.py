"""Whether a model of the plant knows what the actions do.

Under a controller the action follows from the observations, so a model can fit every real step and still credit the
actions with what their causes did. Its posterior does not show that. So the model is believed only if its effects are
those of the cheap data, or if it foresees what real departures from the controller did in episodes that it never saw.
"""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.plant import Plant
from mftorch.tasks.loop import Loop

_ALIKE = 0.8  # the least cosine between two models' effects
_HELD = 12  # steps
_LEAST_SLOPE, _SURE = 0.5, 2.0  # of the real effects on the foreseen ones; standard errors


def knows_effects(plant: Plant, loop: Loop, rng: np.random.Generator) -> bool:
    real, model = plant.real.episodes, plant.model
    noise = 1.5 * np.median(np.abs(plant.real.disturbances), 0)
    weights = (model.moves.usual > 0) / (noise + 0.01 * model.moves.usual + 1e-300)
    features = model.features(real)
    if len(model.moves.heads):
        # Actions that are held for a while have much the same effect whatever the delay.
        first, second = (real.actions[rng.permutation(len(real))[np.arange(len(real)) // _HELD]] for _ in range(2))
        shifted = model.features(replace(real, actions=first)) - model.features(replace(real, actions=second))
        ours, theirs = ((shifted @ layer * weights).ravel() for layer in (plant.moves.mean, model.moves.heads.mean(0)))
        if ours @ theirs > _ALIKE * np.linalg.norm(ours) * np.linalg.norm(theirs):
            return True
    if (halves := real.episode % 2 == 1).sum() == 0:
        return False
    departed = features - model.features(replace(real, actions=_controlled(real, loop)))
    foreseen, errors = np.zeros((2, *plant.real.disturbances.shape))
    for rows in (halves, ~halves):
        layer = model.fitted(real[~rows]).moves.mean
        foreseen[rows] = departed[rows] @ layer * weights
        errors[rows] = (plant.real.disturbances[rows] + features[rows] @ (plant.moves.mean - layer)) * weights
    products, size = (foreseen * errors.clip(-5, 5)).sum(1), np.square(foreseen).sum()
    return bool(size and 1 + (products.sum() - _SURE * np.linalg.norm(products)) / size > _LEAST_SLOPE)


def _controlled(steps: Samples, loop: Loop) -> np.ndarray:
    """The encoded actions that the controller would have taken."""
    controller = loop.task.controller
    assert controller is not None
    episodes = np.split(steps.states, np.flatnonzero(steps.last)[:-1] + 1)
    values = loop.bounded(np.concatenate([controller.fresh()(states) for states in episodes]))
    return values if loop.table is None else loop.nearest(values, loop.task.allowed(steps.states))

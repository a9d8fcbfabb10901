"""Whether a model of the plant knows what the actions do.

Under a controller the action follows from the observations, so a model can fit every real step and still credit the
actions with what their causes did. Its posterior does not show that. So the model is believed in two cases only.
Either its effects are those of cheap data in which the controller works, and the real steps would have shown it if
they were reversed. Or it foresees what real departures from the controller did, in episodes that it never saw.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.plant import ACTIONS, PRODUCTS, Plant
from mftorch.tasks.loop import Loop

_ALIKE = 0.8  # the least cosine between two models' effects
_DECISIVE = 5.0  # the logarithm of a Bayes factor
_HELD = 12  # steps
_FAILING = 10  # times the controller's real loss. A simulator that is merely rough stays far below that.
_LEAST_SLOPE, _SURE = 0.5, 2.0  # of the real effects on the foreseen ones; standard errors


class Support(NamedTuple):
    """What speaks for a departure from the controller."""

    doubt: str | None = None  # why to make none at all
    cheap: bool = False  # the cheap data is borne out, so the model also holds where no real step has been


def effects_support(plant: Plant, loop: Loop, rng: np.random.Generator) -> Support:
    usual = plant.model.moves.usual
    weights = (usual > 0) / (1.5 * np.median(np.abs(plant.real.disturbances), 0) + 0.01 * usual + 1e-300)
    if _bears_out_cheap_data(plant, weights, rng):
        return Support(cheap=True)
    if _foresees_departures(plant, loop, weights):
        return Support()
    return Support("The real steps do not yet show what other actions do")


def loss_ratio(cheap: Samples, real: Samples) -> float:
    """How many times further the best tenth of the cheap episodes fall short of a good reward than the real steps do.

    Feedback turns a reversed effect into a runaway. Yet the real steps can seem to bear that effect out, as when
    every dose comes with the meal that it answers.
    """
    good = np.quantile(real.rewards, 0.95)
    means = np.bincount(cheap.episode, cheap.rewards) / np.bincount(cheap.episode)
    return float((good - np.quantile(means, 0.9)) / (max(good - real.rewards.mean(), real.rewards.std()) + 1e-100))


def _bears_out_cheap_data(plant: Plant, weights: np.ndarray, rng: np.random.Generator) -> bool:
    """`weights` (D,) bring each column's change to the size of its noise."""
    real, model = plant.real.episodes, plant.model
    if not len(model.moves.heads) or loss_ratio(model.cheap.episodes, real) > _FAILING:
        return False
    moves, regressors, inputs = model.moves, model.regressors, model.regressors.of(real)
    # Actions that are held for a while have much the same effect whatever the delay.
    held = [rng.choice(model.cheap.episodes.actions, len(real))[np.arange(len(real)) // _HELD] for _ in range(2)]
    probes = [regressors.of(replace(real, actions=actions)) for actions in held]

    def mirrored(rows: np.ndarray) -> np.ndarray:
        return np.where(np.isin(regressors.groups, (ACTIONS, PRODUCTS)), 2 * inputs.mean(0) - rows, rows)

    def effects(layer: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        found = ((moves.features(first) - moves.features(second)) @ layer * weights).ravel()
        return found / (np.linalg.norm(found) + 1e-300)

    if (ours := effects(plant.moves.mean, *probes)) @ effects(moves.heads.mean(0), *probes) < _ALIKE:
        return False
    # Had the sources been reversed, the real steps must have fitted far worse, or else have overruled them.
    other = moves.adapted(mirrored(inputs), model.changes(real), regressors.groups)
    overruled = ours @ effects(other.mean, *map(mirrored, probes)) > _ALIKE
    return bool(overruled or plant.moves.evidence - other.evidence > _DECISIVE)


def _foresees_departures(plant: Plant, loop: Loop, weights: np.ndarray) -> bool:
    real, model = plant.real.episodes, plant.model
    if not (halves := real.episode % 2 == 1).any():
        return False
    features = model.features(real)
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

"""What IW-FQI tells the user about each source."""

from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.weights import effective_sample_size
from mftorch.models.gps.outcomes import Forecast, TargetModel
from mftorch.models.gps.regression import GaussianProcess
from mftorch.models.gps.source_models import Source
from mftorch.solvers.solver import Metrics

_DOTS = 1200


class Transferred(NamedTuple):
    source: Source
    samples: Samples  # corrected
    weights: np.ndarray  # (N, 2) for rewards and for transitions
    stand_in: np.ndarray  # further transition weight for each target sample
    forecast: Forecast  # of the target's model


def source_report(
    model: TargetModel, target_weights: np.ndarray, parts: list[Transferred]
) -> tuple[Metrics, dict[str, np.ndarray]]:
    """The metrics, and a sample of each source's states with how far they were corrected and their weights."""
    total = target_weights.sum() + sum(part.weights[:, 1].sum() for part in parts)
    metrics: Metrics = {"budget/source_samples": sum(len(part.samples) for part in parts)}
    metrics |= {"weights/share/target": target_weights.sum() / total} | _fit("target", model.gp, model.variance)
    dots = []
    for index, (source, samples, weights, *_) in enumerate(parts):
        shift = model.space.outcomes(samples) - model.space.outcomes(source.samples)
        squared = shift**2 / (model.variance + 1e-100)
        sizes = np.sqrt(np.c_[squared[:, 0], squared[:, 1:].max(1, initial=0)])
        metrics[f"weights/share/{source.name}"] = weights[:, 1].sum() / total
        metrics |= _fit(source.name, source.model.gp, source.model.variance)
        for kind, column, size in zip(("reward", "transition"), weights.T, sizes.T, strict=True):
            metrics[f"weights/{kind}/{source.name}"] = column
            metrics[f"weights/{kind}_ess/{source.name}"] = effective_sample_size(column)
            metrics[f"weights/{kind}_shift/{source.name}"] = np.sqrt(np.mean(size**2))
        rows = slice(None, None, 1 + len(samples) // _DOTS)
        states = samples.states[rows, :2]
        dots.append(
            (
                np.full(len(states), index),
                states,
                samples.actions[rows].reshape(len(states), -1)[:, 0],
                np.c_[sizes, weights[:, 1]][rows],
            )
        )
    names = ("source_index", "source_states", "source_actions", "source_trust")
    details = {name: np.concatenate(column) for name, column in zip(names, zip(*dots, strict=True), strict=True)}
    return metrics, details | {"source_names": np.array([part.source.name for part in parts])}


def _fit(name: str, gp: GaussianProcess, variance: np.ndarray) -> Metrics:
    """R squared on rows left out, for the reward and for the worst column of the change of state."""
    explained = 1 - gp.error / np.maximum(variance, 1e-100)
    fits = {"reward": explained[:1], "transition": explained[1:]}
    return {f"weights/{kind}_r2/{name}": values.min() for kind, values in fits.items() if len(values)}

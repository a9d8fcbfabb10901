"""Whether a learner can honour a user's kernel or mean."""

import numpy as np

from mftorch.errors import InputError
from mftorch.models.gps.outcomes import MAX_COMPARED_COLUMNS, can_compare
from mftorch.models.gps.prior import Prior
from mftorch.models.gps.regression import GaussianProcess
from mftorch.models.scaling import Scaling
from mftorch.tasks.domain import Domain
from mftorch.transfer.counting import Counter
from mftorch.transfer.transfer import Transfer


def check_prior(prior: Prior, transfer: Transfer, domain: Domain) -> None:
    """Fit a few rows of the domain's inputs, so that what cannot work fails before a real step is spent."""
    names, task, layout, rng = " and ".join(prior.own), domain.task, domain.layout, np.random.default_rng(0)
    obstacles = {
        "with controller, safe, history or max_action_change the model is a network": task.loop is not None,
        "the task's equations are its model": task.equations,
        "discrete states are counted, unless solver=fitted": isinstance(transfer, Counter),
        f"Gaussian processes take at most {MAX_COMPARED_COLUMNS} continuous state columns": not can_compare(layout),
    }
    for reason in filter(obstacles.get, obstacles):
        raise InputError(f"{names} cannot be used: {reason}.")
    actions = domain.actions.coordinates(domain.actions.alternatives(1, rng)[0])
    inputs = Scaling(layout, np.zeros(len(layout)), np.ones(len(layout))).width + actions.shape[1]
    points = rng.normal(size=(10, inputs))
    try:
        GaussianProcess(points, points[:, :1], rng, prior=prior).predict(points[:3])
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{names} must work on (N, {inputs}) inputs, with no batch shape: {error}") from error

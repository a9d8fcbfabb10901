"""Bringing a simulator's policy onto the real states, through the task's state map."""

import numpy as np
import torch

from mftorch.data.samples import Samples
from mftorch.models.q.actor import Actor
from mftorch.models.q.mapped import MappedActor, MappedValues, StateMap
from mftorch.models.q.q_function import ActionValues, Design
from mftorch.solvers.anchors import states_around
from mftorch.solvers.solver import Owner, Trained
from mftorch.tasks.task import Task

_MOST_COLUMNS, _FURTHER_PROBES = 2000, 200
_IMITATED_ROWS, _IMITATING_FITS = 20_000, 12


def lifted(low: Trained, learner: Owner, target: Samples, rng: np.random.Generator) -> Trained:
    """A linear map becomes part of the policy. Through any other, action values are imitated on the real states
    once there are some, so that the policy needs no code of the user's. An actor would lose too much by that."""
    task = learner.task
    layout = task.simulators[0].observations.layout
    mapping = StateMap(layout, task.low_states, linear_map(task, target.states))
    if isinstance(low, Actor):
        return MappedActor(low, mapping)
    values = MappedValues(low, mapping)
    return values if mapping.matrix is not None or not len(target) else _imitated(values, learner, target, rng)


def linear_map(task: Task, seen: np.ndarray) -> np.ndarray | None:
    """The (1 + D, D') matrix that does what the state map does, all over the bounds and in the states `seen`."""
    layout, codec, rng = task.layout, task.observations, np.random.default_rng(0)
    if len(layout) > _MOST_COLUMNS:
        return None
    # Each probe of an unbounded column has a size of its own, so that no clip or threshold goes unnoticed.
    count = len(layout) + _FURTHER_PROBES
    sizes = 10 ** rng.uniform(-1, 4, (count, 1))
    low, high = (np.where(np.abs(bound) < 1e15, bound, np.nan) for bound in (layout.low, layout.high + layout.discrete))
    low = np.where(np.isnan(low), np.nan_to_num(high) - sizes, low)
    high = np.where(np.isnan(high), np.maximum(low, 0) + sizes, high)
    probes = low + (high - low) * rng.random((count, len(layout)))
    probes = np.r_[np.where(layout.discrete, np.floor(probes), probes), seen[:: 1 + len(seen) // _FURTHER_PROBES]]
    try:
        probes = np.array([codec.encode_one(codec.decode(probe)) for probe in probes])
        with np.errstate(all="ignore"):
            images = task.low_states(probes)
    except Exception:  # the user's map need not know states that the system never has
        return None
    design = np.c_[np.ones(len(probes)), probes]
    scale, weights = (
        np.abs(design).max(0).clip(min=1e-100),
        1 / np.abs(design / np.median(np.abs(design) + 1e-9, 0)).max(1),
    )
    matrix = np.linalg.lstsq(design / scale * weights[:, None], images * weights[:, None])[0] / scale[:, None]
    matrix = np.where(np.abs(matrix - matrix.round()) < 1e-12, matrix.round(), matrix)
    slack = 1e-5 * np.abs(design) @ np.abs(matrix) + 1e-9
    return matrix if (np.abs(design @ matrix - images) <= slack).all() else None


def _imitated(values: ActionValues, learner: Owner, target: Samples, rng: np.random.Generator) -> ActionValues:
    task, count = learner.task, len(learner.task.actions)
    visited = np.concatenate([target.states, target.next_states[target.terminated == 0]])
    states = states_around(visited, task.layout, max(3, _IMITATED_ROWS // count), rng)
    rows = (states.repeat(count, 0), np.tile(np.arange(count), len(states)), np.ones(count * len(states)), states[:1])
    regression = learner.q.regression(Design(task.layout, count, *rows, _IMITATING_FITS, rng, learner.device))
    regression.pessimistic, wanted = False, torch.tensor(values(states).ravel(), device=learner.device)
    for _ in range(_IMITATING_FITS):
        regression.fit(wanted)
    return regression.result()

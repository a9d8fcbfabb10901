"""A policy's value from logs that it did not learn from."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from os import PathLike

import numpy as np
import torch
from scipy import sparse
from scipy.cluster.vq import vq
from scipy.spatial import KDTree

from mftorch.data.samples import Samples
from mftorch.data.tables import read_transitions
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError
from mftorch.estimators.intervals import Interval, jackknife_interval
from mftorch.estimators.off_policy import Evaluation
from mftorch.estimators.returns import value_bounds
from mftorch.experiments.text import listing, relation
from mftorch.learners.base import Learner
from mftorch.models.points import farthest_points
from mftorch.models.scaling import Scaling
from mftorch.tasks.deadline import find_deadline

MOST_UNKNOWN = 0.1
_BLOCKS, _LEAST_STEPS, _LEAST_ENDINGS = 20, 100, 10
# A fine fit that pools the actions, and a coarse one that hardly does, err in different ways. The interval covers both.
_CENTRES, _POOLING, _NO_POOLING = (100, 40), (0.3, 0.05), (1e-3,)
_STEPS_PER_CENTRE = 25
_CELLS, _ACTION_REACH = (10, 6), 0.35  # for continuous actions, in the two fits; and a distance in half ranges
# An action is known in a state if this many logged steps with it lie within this many spacings of the centres.
_NEIGHBOURS, _REACH = 3, 1.5


@dataclass(frozen=True)
class OfflineEstimate:
    """Discounted returns, averaged over `starts`. With a `refusal`, the intervals are None."""

    steps: int
    starts: str
    refusal: str | None = None
    policy: Interval | None = None
    behaviour: Interval | None = None
    gain: Interval | None = None
    unknown: float | None = None  # the share of the policy's future in which its action has no data
    guess: float | None = None  # the fitted gain, even where the logs cannot support it

    def __str__(self) -> str:
        title = f"Fitted Q evaluation on {self.steps:,} held-out steps"
        if self.gain is None:
            return f"{title}\n  The logs cannot support an answer: {self.refusal}"
        lines = {"Policy": self.policy, "Logged behaviour": self.behaviour, "Gain": self.gain}
        notes = {"Measure": f"discounted return from {self.starts}", "Without data": f"{self.unknown:.1%} of it"}
        return listing(title, lines | notes | {"Verdict": f"the policy is {relation(self.gain)} the logged behaviour"})


def evaluate_offline(learner: Learner, logs: Transitions | Samples | str | PathLike[str]) -> OfflineEstimate:
    """Score the greedy policy against the behaviour in `logs`, which must be the target's and held out.

    Like every such method, it assumes that whoever acted saw nothing that matters beyond the logged state.
    """
    if learner.task.loop is not None:
        learner.task.loop.require_no_past("Score it by running it, in turns with the policy that it is to replace.")
    logs = read_transitions(logs) if isinstance(logs, str | PathLike) else logs
    samples = logs if isinstance(logs, Samples) else learner.task.encode(logs, "The held-out logs")
    refuse_seen(samples, learner.target)
    learner.domain.deadline = learner.domain.deadline or find_deadline(samples, learner.task.layout, learner.horizon)
    samples = learner.domain.ended(samples)
    episodic = bool(samples.terminated.any())
    starts = samples.first_states if episodic else samples.states
    result = OfflineEstimate(len(samples), "the logged episodes' starts" if episodic else "every logged state")
    if (guard := learner.domain.guard) is not None and guard.confounded:
        return replace(result, refusal=f"{guard.doubt}. Give the system's equations as dynamics, to score by replay.")
    if refusal := _too_little(samples, learner.task.gamma):
        return replace(result, refusal=refusal)

    evaluations = _evaluations(learner, samples, starts)
    rows = np.arange(len(samples))
    fits = [evaluation.fit(rows) for evaluation in evaluations]
    result = replace(result, unknown=max(fit.unknown for fit in fits), guess=fits[0].gain)
    if (unknown := result.unknown or 0.0) > MOST_UNKNOWN:
        refusal = (
            f"{unknown:.0%} of the policy's discounted future follows a state near which the logs do not show its "
            f"action; the limit is {MOST_UNKNOWN:.0%}. Log trials of its actions, or evaluate in an environment."
        )
        return replace(result, refusal=refusal)

    # Once the policy leaves the data, its return can be anything that the logged rewards allow.
    paid, discounts = torch.tensor(samples.rewards), torch.tensor(learner.domain.discounts(samples))
    low, high = value_bounds(paid, discounts, learner.task.gamma, len(samples))
    found = []
    for evaluation, fit in zip(evaluations, fits, strict=True):
        parts = [evaluation.fit(np.delete(rows, block)) for block in np.array_split(rows, _BLOCKS)]
        behaviour, gain = np.array([part[:2] for part in (fit, *parts)]).T
        intervals = np.array([jackknife_interval(x[0], x[1:]) for x in (behaviour + gain, behaviour, gain)])
        found.append(intervals + np.outer([1, 0, 1], [0, -1, 1]) * fit.unknown * (high - low))
    # What the first fit's pooling costs, the second's costs in part, so the truth may lie beyond the second.
    found.append(found[-1] + (found[-1] - found[0])[:, :1] / 2)
    hull = np.c_[found[0][:, 0], np.min(found, 0)[:, 1], np.max(found, 0)[:, 2]]
    slack = 0.01 * max(high - low, abs(low))
    if hull[0, 1] > high + slack or hull[0, 2] < low - slack:
        return replace(result, refusal="the fitted value lies beyond what the logged rewards allow.")
    hull[:2] = hull[:2].clip(low, high)
    hull[2] = hull[2].clip(low - hull[1, 2], high - hull[1, 1])
    policy, logged, lead = (Interval(*row) for row in hull.tolist())
    return replace(result, policy=policy, behaviour=logged, gain=lead)


def refuse_seen(samples: Samples, trained: Samples) -> None:
    """Steps that are mostly distinct recur only if they are the same steps."""
    held, seen = (
        {row.tobytes() for row in np.c_[s.states, s.actions, s.rewards, s.next_states]} for s in (samples, trained)
    )
    shared = len(held & seen)
    if len(held) > 0.9 * len(samples) and shared > 0.5 * min(len(held), len(seen)):
        raise InputError(f"The policy learned from {shared:,} of these steps. Evaluate it on logs that were held out.")


def _too_little(samples: Samples, gamma: float) -> str | None:
    if len(samples) < _LEAST_STEPS:
        return f"it takes at least {_LEAST_STEPS} steps."
    # Each step ends a sum of rewards with the chance 1 - discount.
    endings = (1 - gamma * (1 - samples.terminated)).sum()
    if endings < _LEAST_ENDINGS:
        return f"they span {endings:.1f} episodes or horizons of 1 / (1 - gamma) steps, and it takes {_LEAST_ENDINGS}."
    return None


def _evaluations(learner: Learner, samples: Samples, starts: np.ndarray) -> list[Evaluation]:
    """One for each resolution. Where states recur, each is its own feature."""
    task, size = learner.task, len(samples)
    queries = np.concatenate([samples.next_states, starts])
    # No action is needed after an ending, and a mask may leave none there.
    live = np.r_[samples.terminated < 1, np.ones(len(starts), bool)]
    greedy = np.zeros((len(queries), *samples.actions.shape[1:]), samples.actions.dtype)
    greedy[live] = learner.best_actions(queries[live])
    states = np.concatenate([samples.states, queries])
    distinct, label = np.unique(states, axis=0, return_inverse=True)
    poolings: tuple[float, ...]
    if task.layout.discrete.all() or len(distinct) <= size / _STEPS_PER_CENTRE:
        bases, poolings, reach = [sparse.eye_array(len(distinct), format="csr")[label]], _NO_POOLING, None
    else:
        points = Scaling.of(task.layout, samples.states)(states)
        counts = [min(count, size * count // (_CENTRES[0] * _STEPS_PER_CENTRE)) for count in _CENTRES]
        found = [_radial_basis(points, size, max(2, count)) for count in counts]
        bases, poolings, reach = [basis for basis, _ in found], _POOLING, _REACH * found[0][1]
    fits = list(zip(bases, poolings, strict=True))
    listings = [
        (samples.actions, greedy, np.ones(len(greedy), bool), 0 if task.actions.continuous else len(task.actions))
    ]
    if task.actions.continuous:
        listings = [
            _in_cells(task.actions.coordinates(samples.actions), task.actions.coordinates(greedy), count)
            for count in _CELLS
        ]
    evaluations = []
    for (basis, pooling), (taken, choices, near, count) in islice(
        zip(cycle(fits), cycle(listings)), max(len(fits), len(listings))
    ):
        cells = label * count + np.r_[taken, choices]
        known = np.isin(cells[size:], cells[:size]) if reach is None else _known(points, taken, choices, reach)
        steps = (taken, samples.rewards, task.gamma * (1 - samples.terminated))
        evaluations.append(
            Evaluation(basis[:size], *steps, basis[size:], np.where(known & near, choices, -1), count, pooling)
        )
    return evaluations


def _in_cells(taken: np.ndarray, greedy: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Continuous actions as the numbers of at most `count` cells: the logged ones, the policy's, whether the latter
    lie near enough to the middle of their cell for the logged ones to stand in, and the number of cells."""
    centres = _centres(taken, count)
    choices, distance = vq(greedy, centres)
    return vq(taken, centres)[0], choices, distance <= _ACTION_REACH, len(centres)


def _centres(points: np.ndarray, count: int) -> np.ndarray:
    """By k-means, from points that lie far apart."""
    sample = points[:: max(1, len(points) // 20_000)]
    centres = sample[farthest_points(torch.from_numpy(sample), count).numpy()]
    for _ in range(10):
        members = sparse.eye_array(len(centres), format="csr")[vq(sample, centres)[0]]
        centres = (centres + members.T @ sample) / (1 + members.sum(0))[:, None]
    return centres


def _known(points: np.ndarray, actions: np.ndarray, choices: np.ndarray, reach: float) -> np.ndarray:
    """Whether the logs hold each query's chosen action within `reach`. `points` are the states, then the queries."""
    logged, queries, known = points[: len(actions)], points[len(actions) :], np.zeros(len(choices), bool)
    for action in np.intersect1d(actions, choices):
        distance, _ = KDTree(logged[actions == action]).query(queries[choices == action], [_NEIGHBOURS])
        known[choices == action] = distance[:, 0] <= reach
    return known


def _radial_basis(points: np.ndarray, logged: int, count: int) -> tuple[sparse.csr_array, float]:
    """Sparse features of the points that sum to 1, from centres among the first `logged`, and the centres' spacing."""
    centres = _centres(points[:logged], count)
    tree = KDTree(centres)
    spacing = float(np.median(tree.query(centres, [2])[0])) if len(centres) > 1 else 1.0
    distance, nearest = tree.query(points, list(range(1, min(12, len(centres)) + 1)))
    weights = np.exp(-0.5 * (distance**2 - distance[:, :1] ** 2) / (0.7 * spacing) ** 2)
    weights /= weights.sum(1, keepdims=True)
    entries = (weights.ravel(), nearest.ravel(), np.arange(len(points) + 1) * weights.shape[1])
    return sparse.csr_array(entries, (len(points), len(centres))), spacing

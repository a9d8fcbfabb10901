"""Where a simulator's steps differ from the high-fidelity ones, in words."""

import math
from dataclasses import dataclass

import numpy as np

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.estimators.agreement import gap
from mftorch.estimators.exchangeability import departures, rare_events, unheard_of
from mftorch.tasks.actions import ActionCodec

_NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Difference:
    outcome: str  # "reward", "ending", or "next" and a column of the state
    share: float  # of the outcome's own spread; infinite where it has none
    follows: bool
    where: str

    def __str__(self) -> str:
        size = f"by {self.share:.0%} of its spread" if self.share < 2 else f"by {self.share:.2g} times its spread"
        size = "where the real one does not vary" if math.isinf(self.share) else size
        return f"{self.outcome} is off {size}; {self.where}"


def differences(real: Samples, draws: Samples, layout: Layout, actions: ActionCodec) -> list[Difference]:
    """The outcomes that clearly differ, worst first. `draws` holds the simulator's repeats of each step in turn."""
    names = ["reward", "ending", *(f"next {name}" for name in layout.names)]
    labels = np.r_[False, True, layout.discrete]

    def outcomes(samples: Samples) -> np.ndarray:
        change = layout.difference(samples.next_states, samples.states)
        return np.c_[samples.rewards, samples.terminated, np.where(layout.discrete, samples.next_states, change)]

    ours, theirs = outcomes(real), outcomes(draws).reshape(len(real), -1, len(names))
    gaps = {column: gap(ours[:, column], theirs[..., column], label) for column, label in enumerate(labels)}
    # A few large gaps, such as rare losses, escape a test of the mean.
    points = np.c_[real.states, actions.coordinates(real.actions)]
    sudden = departures(ours, theirs, points, (_NEGLIGIBLE * ours.std(0) + 1e-6 * np.abs(ours)) * ~labels)
    sudden[0] |= unheard_of(ours[:, 0], theirs[..., 0])
    clear = [column for column, found in gaps.items() if (found.clear or sudden[column]) and found.share > _NEGLIGIBLE]
    result = []
    for column in sorted(clear, key=lambda column: (gaps[column].follows, -gaps[column].share))[:8]:
        found = gaps[column]
        place, rows = _worst_place(real, found.excess * np.sign(found.excess.mean()), layout, actions)
        if labels[column]:
            detail = f"{(ours[rows, column, None] != theirs[rows, :, column]).mean():.0%} of the draws differ"
        else:
            detail = (
                f"real minus simulated averages {(ours[rows, column] - theirs[rows, :, column].mean(1)).mean():+.3g}"
            )
            errors = ours[:, column] - np.median(theirs[..., column], 1)
            if (rare := rare_events(errors[:, None], np.median(errors))[:, 0]).any():
                detail += (
                    f"; {rare.sum()} of the {len(rare)} real steps are off by about {np.median(errors[rare]):+.3g}"
                )
        result.append(Difference(names[column], found.share, found.follows, f"{place}, {detail}"))
    return result


def _worst_place(real: Samples, errors: np.ndarray, layout: Layout, actions: ActionCodec) -> tuple[str, np.ndarray]:
    """At most two conditions that single out the largest errors, and the rows that meet them."""
    from sklearn.tree import DecisionTreeRegressor

    centre = real.states.mean(0)
    inputs = np.c_[real.states - centre, real.actions if actions.continuous else actions.certain(real.actions)]
    errors = errors / errors.mean()
    # A split must explain a tenth of the errors' mean square, or noise would name a place.
    least = 0.1 * (errors**2).mean()
    model = DecisionTreeRegressor(max_depth=2, min_samples_leaf=5, min_impurity_decrease=least, random_state=0)
    tree = model.fit(inputs, errors).tree_
    worst = int(model.predict(inputs).argmax())
    conditions = []
    for node in model.decision_path(inputs[[worst]]).indices[:-1]:
        column, limit = tree.feature[node], tree.threshold[node]
        above = inputs[worst, column] > limit
        if column < len(layout):
            conditions.append(f"{layout.names[column]} {'>' if above else '<'} {limit + centre[column]:.4g}")
        elif actions.continuous:
            conditions.append(f"{actions.labels[column - len(layout)]} {'>' if above else '<'} {limit:.4g}")
        else:
            conditions.append(f"the action is {'' if above else 'not '}{actions.labels[column - len(layout)]}")
    leaves = model.apply(inputs)
    return f"most where {' and '.join(conditions)}" if conditions else "everywhere", leaves == leaves[worst]

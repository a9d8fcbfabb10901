"""Another site's inputs in the target's terms, and how much they count."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.inputs import Extension, Scale, belief
from mftorch.tasks.equations import Schema
from mftorch.tasks.rows import Rows
from mftorch.transfer.pooling import Weigh

_SHARED_ROWS = 0.5  # of the target's, which a source must cover for the two to be compared at the same times
_SHARED_WEATHER = 0.5  # the least correlation of two sites' departures from their seasonal means


def corrected(schema: Schema, target: Rows, source: Rows) -> Rows:
    """The source's rows, with the target's seasonal mean and spread in each input and each extra column."""
    _, mine, theirs = np.intersect1d(target.times[:, 0], source.times[:, 0], return_indices=True)
    waves, other_waves, next_waves = map(schema.waves, (target.states, source.states, source.next_states))

    def extension(own: np.ndarray, other: np.ndarray) -> Extension:
        if len(mine) >= max(_SHARED_ROWS * len(target), 2):
            shared = Extension((own[mine], waves[mine]), (other[theirs], other_waves[theirs]), concurrent=True)
            if shared.correlation >= _SHARED_WEATHER:
                return shared
        return Extension((own, waves), (other, other_waves), concurrent=False)

    states, next_states, extras = source.states.copy(), source.next_states.copy(), source.extras.copy()
    for column in schema.inputs:
        moved = extension(target.states[:, column], states[:, column])
        states[:, column], next_states[:, column] = (
            moved(states[:, column], other_waves),
            moved(next_states[:, column], next_waves),
        )
    for column in range(extras.shape[1]):
        extras[:, column] = extension(target.extras[:, column], extras[:, column])(extras[:, column], other_waves)
    return replace(source, states=states, next_states=next_states, extras=extras)


def importance(schema: Schema, target: Rows, source: Rows, weigh: Weigh) -> np.ndarray:
    """(N,) IW-FQI's transition weight of each of the source's rows, from each site's model of its next inputs."""
    scales = [Scale.of(target.states[:, column], source.states[:, column]) for column in schema.inputs]

    def scaled(states: np.ndarray) -> np.ndarray:
        """After a column of zeros, which stands for the reward: the user's function gives that for every site."""
        return np.c_[
            np.zeros(len(states)), *(scale(states[:, c]) for scale, c in zip(scales, schema.inputs, strict=True))
        ]

    (own, outcomes), (at, theirs) = (
        (np.c_[schema.waves(rows.states), scaled(rows.states)[:, 1:]], scaled(rows.next_states))
        for rows in (target, source)
    )
    none = np.zeros(len(source))
    steps = Samples.independent(source.states, none.astype(int), none, source.next_states, none)
    return weigh(steps, theirs, belief(own, outcomes, at), belief(at, theirs, at))[1]

"""Bringing users' transitions and environments into a task's spaces."""

import warnings
from dataclasses import replace

import numpy as np
from gymnasium import Space, spaces

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.data.table_file import column_key
from mftorch.data.transitions import Transitions, numbers
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.rounding import gap_effects
from mftorch.models.scaling import Scaling
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.observations import ObservationCodec
from mftorch.tasks.reward import KnownReward

_MOST_COLUMNS = 200  # of a state whose outcomes are adjusted


def encode_transitions(
    given: Transitions,
    observations: ObservationCodec,
    actions: ActionCodec,
    role: str,
    reward: KnownReward | None = None,
) -> Samples:
    if not isinstance(given, Transitions):
        raise InputError(f"{role} must be a mftorch.Transitions, not {type(given).__name__}.")
    if not len(given):
        return Samples.empty(len(observations.layout))
    try:
        states, next_states = (_states(given, x, observations) for x in (given.observations, given.next_observations))
        taken, gaps = actions.nearest(given.actions)
        behaviour = None if actions.continuous else _behaviour(given, taken, len(actions))
    except InputError as error:
        raise InputError(f"{role}: {error}") from None
    last = given.terminated | given.truncated
    last[:-1] |= (next_states[:-1] != states[1:]).any(1)
    if given.episode is not None:
        labels = np.asarray(given.episode)
        last[:-1] |= labels[:-1] != labels[1:]
    last[-1] = True
    steps = Samples(states, taken, given.rewards.copy(), next_states, given.terminated.astype(float), last, behaviour)
    if not len(moved := np.flatnonzero(gaps.any(1))):
        return steps
    distances = np.abs(gaps[moved]).max(1)
    message = (
        f"{role}: {len(moved):,} of {len(steps):,} actions are off the grid, and were moved to the nearest level: by "
        f"{distances.mean():.3g} on average, and by {distances.max():.3g} at most. Their outcomes were adjusted as far "
        "as the logs show how. With a Box as the action_space, leaving out action_levels keeps them exact."
    )
    warnings.warn(message, MftorchWarning, 4)
    steps = _at_their_levels(steps, gaps, observations.layout, actions)
    if reward is not None:
        steps.rewards[moved] = reward(steps[moved]).rewards
    return steps


def _at_their_levels(steps: Samples, gaps: np.ndarray, layout: Layout, actions: ActionCodec) -> Samples:
    """What the levels would have led to. Otherwise a model credits a controller's fine work to the system itself."""
    if len(layout) > _MOST_COLUMNS:
        return steps
    states = Scaling.of(replace(layout, discrete=np.zeros(len(layout), bool)), steps.states)(steps.states)
    effects = gap_effects(states, actions.coordinates(steps.actions), gaps, steps.outcomes(layout))
    next_states = layout.moved(steps.next_states, -effects[:, 2:] * ~layout.discrete)
    return replace(steps, rewards=steps.rewards - effects[:, 0], next_states=next_states)


def _states(given: Transitions, values: object, codec: ObservationCodec) -> np.ndarray:
    if given.columns is None:
        states, _ = codec.encode(values)
        if len(states) != len(given):
            raise InputError(f"there are {len(given)} rewards but {len(states)} observations of {codec.space}.")
        return states
    have, want = ([column_key(name) for name in names] for names in (given.columns, codec.layout.names))
    table = numbers(values, "observations").reshape(len(given), len(have))
    if given.by_sorted_keys and [want[column] for column in codec.places.argsort()] == have:
        return codec.checked(table)
    if set(want) <= set(have):
        return codec.checked(table[:, [have.index(name) for name in want]])
    if not all(name.startswith("obs") for name in want):
        raise InputError(f"it lacks the columns {[name for name in want if name not in have]}; it has {have}.")
    if len(have) != len(want):
        raise InputError(f"it has the {len(have)} state columns {have}, but {codec.space} has {len(want)}.")
    return codec.checked(table if given.by_sorted_keys else table[:, codec.places])


def _behaviour(given: Transitions, taken: np.ndarray, count: int) -> np.ndarray | None:
    """The acting policy's probabilities, if those of every action are known."""
    if given.action_probabilities is None:
        return None
    values = numbers(given.action_probabilities, "action_probabilities")
    whole = values.shape[1:] == (count,)
    valid = np.allclose(values.sum(1), 1, atol=1e-3) if whole else values.ndim == 1
    if (
        not valid
        or values.min() < 0
        or values.max() > 1
        or (values[range(len(taken)), taken] if whole else values).min() == 0
    ):
        raise InputError(f"action_probabilities must be {count} probabilities a step, or that of the action taken.")
    return values if whole else None


def require_same_observations(theirs: ObservationCodec, ours: ObservationCodec, role: str, advice: str = "") -> None:
    have, want = theirs.signature(), ours.signature()
    if have != want:
        missing = [path[-1] for path in want if path not in have and path and isinstance(path[-1], str)]
        lacks = f" It lacks the keys {missing}." if missing else ""
        raise InputError(
            f"{role} has the observation space {_brief(theirs.space)}, "
            f"which does not match the task's {_brief(ours.space)}.{lacks}{advice}"
        )


def require_same_actions(theirs: Space, ours: ActionCodec, role: str) -> None:
    if isinstance(theirs, spaces.Box) and isinstance(ours.space, spaces.Box):
        same = theirs.shape == ours.space.shape
    else:
        same = theirs == ours.space
    if not same:
        raise InputError(f"{role} has the action space {theirs}, which does not match the task's {ours.space}.")


def _brief(space: Space) -> str:
    return f"Box of shape {space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())

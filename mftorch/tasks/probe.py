"""What a simulator can do, found out by replaying its own steps. None of this costs a real step."""

import time
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.exchangeability import departures
from mftorch.tasks.adapters import clips, shown_in_full
from mftorch.tasks.deadline import Deadline, find_deadline, has_clock
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import ENDLESS, Policy, Step, reset_seed, stacked

STEPS = 400
_LONGEST, _CLOCKED_EPISODES = 1000, 8
_CHEAP_RESET = 5e-4  # seconds
_REPLAYED, _DRAWS, _LUCKLESS_STEPS = 200, 4, 20
# A replayed outcome may be off by this share of its spread. MuJoCo's contact solver keeps a little of its own past.
_TOLERANCE, _ADAPTED_TOLERANCE, _ADAPTED_MISSES = 0.02, 0.2, 0.05


@dataclass(frozen=True)
class Probe:
    settable: bool  # it starts from a chosen state, and goes on as if it had come there by itself
    hidden_state: bool  # it shows the chosen observation, and does not go on so
    repeatable: bool  # a seed and the actions fix an episode
    deterministic: bool  # the state and the action fix a step
    independent: bool  # its copies are proved not to disturb each other
    episodes: Samples  # under the policy that probed
    length: int | None  # at which every episode is cut, if one does for all
    cheap_setting: bool  # a step from a chosen state is exact, and costs little more than any other
    deadline: Deadline | None
    step_seconds: float
    steps: int  # that probing took

    @property
    def verdict(self) -> str:
        if self.hidden_state:
            return "a chosen state is only partly set: steps from it differ from the simulator's own, so some is hidden"
        return "a chosen state is really set" if self.settable else "it cannot start from a chosen state"


@dataclass
class _Played:
    seed: int
    steps: list[Step]
    generators: list[Any]  # the state of the environment's own generator before each step
    truncated: bool = False  # the environment cut it


def probe(simulator: Simulator, policy: Policy, steps: int = STEPS) -> Probe:
    """Play about `steps` steps, and repeat some of them by seed and from their states."""
    rng, layout = np.random.default_rng(0), simulator.observations.layout
    if simulator.batch:
        began = time.perf_counter()
        limited = min(simulator.horizon or ENDLESS, _LONGEST)
        episodes = simulator.episodes(policy, max(1, min(_CLOCKED_EPISODES, steps // limited)), rng, most=limited)
        seconds = (time.perf_counter() - began) / int(np.bincount(episodes.episode).max()) / 100
        deadline = find_deadline(episodes, layout, simulator.horizon)
        return Probe(
            True, False, True, False, True, episodes, simulator.horizon, True, deadline, seconds, len(episodes)
        )

    before, played, times = simulator.attempts, list[_Played](), list[float]()
    while (left := steps - len(times)) > 0 or len(played) < 2:
        played.append(_play(simulator, policy, rng, min(_LONGEST, max(left, steps // 2)), times))
    episodes = stacked([step for one in played for step in one.steps])
    deadline = None
    if has_clock(episodes, layout):
        whole = simulator.episodes(policy, max(2, min(_CLOCKED_EPISODES, 10 * steps // len(played[0].steps))), rng)
        deadline = find_deadline(whole, layout, simulator.horizon)
    repeatable = _repeats(simulator, played, None)
    independent = repeatable and simulator.make_copies(2) == 2 and _repeats(simulator, played[:1], simulator.copies[1])
    setting: list[float] = []
    try:
        faithful = _faithful(simulator, played, episodes, repeatable, rng, setting)
    except Exception:  # whatever the reset makes of an option that it does not know
        faithful = None
    hidden = faithful is False and simulator.setter is None
    # The median shrugs off a busy moment, and the mean of the faster steps still counts the costlier kinds of step.
    seconds = float(np.minimum(times, 3 * np.median(times)).mean())
    deterministic = bool(faithful and repeatable and _without_luck(simulator, played))
    spent = simulator.attempts - before + len(played[0].steps) * independent
    cut = {len(one.steps) for one in played if one.truncated}
    length = simulator.horizon or (cut.pop() if len(cut) == 1 and len(played) > 2 else None)
    cheap = bool(faithful and not clips(simulator.env) and np.median(setting) < _CHEAP_RESET + seconds / 2)
    kinds = bool(faithful), hidden, repeatable, deterministic, independent
    return Probe(*kinds, episodes, length, cheap, deadline, seconds, spent)


def replay(simulator: Simulator, seed: int, actions: np.ndarray, beside: Simulator | None = None) -> Samples:
    """The episode of this seed under these actions, for as long as it lasts. `beside` is stepped in between."""
    state, steps, going = simulator.restart(seed), [], False
    for count, action in enumerate(actions, 1):
        if beside is not None:
            if not going:
                beside.restart(seed + count)
            going = not any(beside.step(action, "a replayed step")[2:])
        result = simulator.step(action, "a replayed step")
        steps.append(simulator.record(state, action, np.zeros(0), result, count, np.inf))
        if steps[-1].last:
            break
        state = result[0]
    return replace(stacked(steps), behaviour=None)


def _play(simulator: Simulator, policy: Policy, rng: np.random.Generator, most: int, times: list[float]) -> _Played:
    played = _Played(reset_seed(rng), [], [])
    state, most = simulator.restart(played.seed), min(most, simulator.horizon or most)
    while not (played.steps and played.steps[-1].last):
        action = simulator.actions.draw_one(behaviour := policy(state[None])[0], rng)
        played.generators.append(simulator.env.unwrapped.np_random.bit_generator.state)
        began = time.perf_counter()
        result = simulator.step(action, f"step {len(played.steps) + 1}")
        times.append(time.perf_counter() - began)
        played.steps.append(simulator.record(state, action, behaviour, result, len(played.steps) + 1, most))
        state, played.truncated = result[0], result[3]
    return played


def _repeats(simulator: Simulator, played: list[_Played], beside: Simulator | None) -> bool:
    for one in played:
        once = stacked(one.steps)
        try:
            again = replay(simulator, one.seed, once.actions, beside)
        except Exception:
            if beside is None:
                raise
            return False
        if not (np.array_equal(once.next_states, again.next_states) and np.array_equal(once.rewards, again.rewards)):
            return False
    return True


def _without_luck(simulator: Simulator, played: list[_Played]) -> bool:
    """Whether no step drew from the environment's generator, and other seeds give the same steps."""
    if any(state != one.generators[0] for one in played for state in one.generators):
        return False
    steps = stacked(played[0].steps)[: _LUCKLESS_STEPS // 2]
    first, second = (simulator.sample(steps.states, steps.actions, np.random.default_rng(n), False) for n in range(2))
    return np.array_equal(first.rewards, second.rewards) and np.array_equal(first.next_states, second.next_states)


def _faithful(
    simulator: Simulator,
    played: list[_Played],
    episodes: Samples,
    repeatable: bool,
    rng: np.random.Generator,
    times: list[float],
) -> bool:
    """Whether steps from chosen states are those that the episodes took there. It raises if no state can be chosen.

    They are taken in random order, so that what the step before left behind cannot pass for a state that was set.
    The seconds that each setting took are added to `times`.
    """
    layout, generators = simulator.observations.layout, [state for one in played for state in one.generators]
    first, shown = np.roll(episodes.last, 1), shown_in_full(simulator.env, episodes.states)
    rows = rng.permutation(np.flatnonzero(shown & (first | (rng.random(len(first)) * len(first) < _REPLAYED))))
    taken, results = episodes[rows], []
    if not len(rows):
        raise InputError("No state is shown in full.")
    for row in rows:
        began = time.perf_counter()
        simulator.restart_from(episodes.states[row], reset_seed(rng))
        times.append(time.perf_counter() - began)
        simulator.env.unwrapped.np_random.bit_generator.state = deepcopy(generators[row])
        results.append(simulator.step(episodes.actions[row], "a step from a chosen state"))
    next_states, rewards, terminated, _ = map(np.array, zip(*results, strict=True))
    again = Samples.independent(taken.states, taken.actions, rewards, next_states, terminated)

    outcomes, adapted = taken.outcomes(layout), simulator.setter is not None and not layout.discrete.all()
    rounding = 1e-5 * np.c_[np.abs(taken.rewards), np.zeros(len(taken)), np.abs(taken.next_states)] + 1e-9
    slack = (_ADAPTED_TOLERANCE if adapted else _TOLERANCE) * outcomes.std(0) * ~np.r_[False, True, layout.discrete]
    missed = (np.abs(again.outcomes(layout) - outcomes) > slack + rounding).any(1)
    if missed.mean() <= _ADAPTED_MISSES * adapted:
        return True
    if repeatable and not missed[first[rows]].any():
        return False
    # Its noise comes from a generator that cannot be wound back, so only the distributions can be compared.
    draws = simulator.sample(taken.states.repeat(_DRAWS, 0), taken.actions.repeat(_DRAWS, 0), rng)
    drawn = draws.outcomes(layout).reshape(len(taken), _DRAWS, -1)
    return not departures(outcomes, drawn, np.c_[taken.states, episodes.ages[rows]], slack + rounding).any()

"""A policy's value in the high-fidelity environment, with a simulator as the control variate."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from mftorch.errors import InputError
from mftorch.estimators.intervals import LEVEL, Interval, controlled_interval, correlation_interval, mean_interval
from mftorch.experiments.reports.plant_report import against_controller
from mftorch.experiments.text import correlation_text, listing
from mftorch.learners.base import Learner
from mftorch.settings import checked
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.operating import Operating
from mftorch.tasks.system import Policy, System

LOW_PER_HIGH = 30
_LEAST_PAIRS = 8
_HIGH, _LOW = 101, 102  # random streams that learning never uses


@dataclass(frozen=True)
class OnlineEstimate:
    """`value` is the answer. It is None after one episode, or if all scored the same: no spread can be measured."""

    scores: np.ndarray
    score: str
    value: Interval | None
    plain: Interval | None  # from the high-fidelity scores alone
    correlation: Interval | None  # of the paired scores, if a simulator was used
    high_steps: int
    low_steps: int
    learned_from: int  # high-fidelity steps, which tells this policy from the run's others
    controller_scores: np.ndarray | None = None  # on the seeds of the policy's episodes
    lead: Interval | None = None  # over the controller; None if every pair differed by the same

    def __str__(self) -> str:
        count = len(self.scores)
        lines: dict[str, object] = {"Value": self.value}
        if self.value is None:
            rare = f"up to {1 - (1 - LEVEL) ** (1 / count):.0%} of episodes could still differ"
            lines["Value"] = f"{self.scores[0]:.5g} each time, which gives no interval; {rare}"
        elif self.correlation is not None:
            lines |= {"Without simulator": self.plain, "Correlation": correlation_text(self.correlation)}
        if (theirs := self.controller_scores) is not None:
            lines["Controller"] = f"{theirs.mean():.5g}, from {len(theirs)} episodes with the same seeds"
            same = f"It led the controller by {self.scores[0] - theirs[0]:.5g} each time, which gives no interval."
            lines["Verdict"] = same if self.lead is None else against_controller(self.lead, len(theirs))
        lines["Spent"] = f"{self.high_steps:,} high-fidelity steps, {self.low_steps:,} simulator steps"
        return listing(f"The greedy policy's {self.score} reward, from {count} high-fidelity episodes", lines)


def evaluate_online(
    learner: Learner, episodes: int, low_episodes: int | None = None, seed: int = 0, controller: bool = True
) -> OnlineEstimate:
    """Spend exactly `episodes` high-fidelity episodes, which go into the ledger and never feed learning.

    The task's first simulator repeats each with the same seed, and plays `low_episodes` more to measure its own
    mean: by default 30 for each high-fidelity one, and with 0 it is not used. The interval holds whatever the
    simulator does, and narrows as far as equal seeds give the two similar scores.

    If the task has a controller, that plays half of the episodes, in turns with the policy and on the same seeds,
    unless `controller` is false or there are fewer than 4.
    """
    task, count = learner.task, checked("episodes", episodes, int, 1)
    rival = task.loop if controller and task.loop and task.loop.controlled and count >= 4 else None
    pairs = count // 2 if rival else 0
    count -= pairs
    further = LOW_PER_HIGH * count if low_episodes is None else checked("low_episodes", low_episodes, int, 0)
    if 0 < further < count:
        raise InputError(f"low_episodes must be 0, or at least the {count} high-fidelity episodes.")
    high, ledger = learner.expensive("evaluate"), learner.ledger
    policy, low_policy = learner.greedy(), _low_policy(learner)
    before = ledger.eval_steps, ledger.low_steps
    # The ledger's count is part of the seed, so that evaluating again gives new episodes.
    entropy = [learner.seed, checked("seed", seed, int, 0), ledger.eval_steps]
    streams = [[*entropy, _HIGH, number] for number in range(count)]

    def play(system: System, acting: Policy, stream: list[int], many: int = 1) -> np.ndarray:
        rng = np.random.default_rng(stream)
        if system is high:
            return task.scores(learner.experience.test(high, acting, many, rng, ledger))
        played = system.episodes(acting, many, rng, test=True)
        ledger.low_steps += len(played)
        return task.scores(played)

    paired = None
    if low_policy is not None and further and count >= _LEAST_PAIRS:
        # A batch draws its random numbers in another way, so the simulator steps as the expensive system does.
        low = copy(task.simulators[0])
        low.batch = low.batch if high.batch else None
        # The simulator goes first, so that a fault in it costs no expensive step.
        controls = play(low, low_policy, [*entropy, _LOW], further)
        paired = np.concatenate([play(low, low_policy, stream) for stream in streams])
    own, theirs = [], []
    for number, stream in enumerate(streams):
        own.append(play(high, policy, stream))
        if rival is not None and number < pairs:
            theirs.append(play(high, Operating(LoopPolicy(rival, np.zeros(rival.size))), stream))
    scores, usual = np.concatenate(own), np.concatenate(theirs) if theirs else None
    lead = mean_interval(leads) if usual is not None and np.ptp(leads := scores[:pairs] - usual) > 0 else None
    value = plain = mean_interval(scores) if np.ptp(scores) > 0 else None
    if paired is not None and plain is not None:
        value = controlled_interval(scores, paired, controls)
    correlation = None if paired is None else correlation_interval(scores, paired)
    spent = ledger.eval_steps - before[0], ledger.low_steps - before[1]
    return OnlineEstimate(scores, task.score, value, plain, correlation, *spent, ledger.high_steps, usual, lead)


def _low_policy(learner: Learner) -> Policy | None:
    """Any policy makes a valid control. With a state map, the nearest to hand is the simulator's own."""
    if not learner.task.simulators:
        return None
    if learner.task.state_map is None:
        return learner.greedy()
    if (found := learner.low_policy()) is None:
        return None
    policy, domain = found
    return lambda states: domain.actions.certain(domain.greedy(states, policy))

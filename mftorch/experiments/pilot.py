"""A few high-fidelity episodes that show what a simulator is worth, and that training then reuses."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from mftorch.data.files import CHECKPOINT
from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.allocation import Allocation, allocate
from mftorch.estimators.intervals import Interval, correlation_interval
from mftorch.experiments.differences import Difference, differences
from mftorch.experiments.evaluation.evaluations import plain
from mftorch.experiments.folder import refuse_used, write_json
from mftorch.experiments.run import journalled
from mftorch.experiments.text import correlation_text, listing
from mftorch.learners.base import Learner
from mftorch.learners.composed import Composed
from mftorch.settings import checked
from mftorch.tasks.adapters import shown_in_full
from mftorch.tasks.budget import Budget
from mftorch.tasks.domain import Domain
from mftorch.tasks.experience import episode_stream
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import stacked
from mftorch.transfer.looping import Looping
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.pairing import By, pair

PILOT = "pilot.json"
PILOT_EPISODES, PILOT_PLAN = 10, 100
_STREAM = 103  # one that learning never uses
_DRAWS, _MOST_STEPS, _MOST_NUMBERS = 8, 2000, 1_000_000  # of the comparison of single steps
_WORTHWHILE = 1.2  # times less variance


@dataclass(frozen=True)
class Findings:
    """About one simulator."""

    simulator: str
    state_setting: str  # whether it can start from a chosen state
    hidden_state: bool
    compared: bool  # it could repeat the real steps, by itself or through a model of it
    repeatable: bool  # a seed fixes its episode
    same_starts: bool  # a seed gives it the start that the expensive system has
    cost_ratio: float
    correlation: Interval  # of the scores of episodes with the same seed and policy
    differences: list[Difference]
    split: Allocation  # of `plan` episodes' cost, for measuring a policy's value
    least_saving: float  # at the low end of the correlation's interval
    plan: int
    scores: tuple[float, float]  # the means of the real episodes and of its own

    @property
    def verdict(self) -> str:
        if not self.compared:
            training = "It can be solved, but not corrected: it could not repeat the real steps. Compare the scores."
        elif astray := [found.outcome for found in self.differences if not found.follows]:
            advice = "The cause may be its units, signs or order of actions, or state that the observation leaves out."
            advice = "It has state that the observation leaves out." if self.hidden_state else advice
            training = f"Expect little from it in training: it does not follow the real {', '.join(astray)}. {advice}"
        elif self.differences:
            training = "Train with it: it is off, but follows the real system, so MFMC can learn the difference."
        else:
            training = "Train with it: these steps show no difference from the real system."
        if tuple(self.correlation[1:]) == (-1, 1):
            return training
        if self.least_saving > _WORTHWHILE:
            return f"{training}\nIt also makes evaluation cheaper."
        if self.split.saving > _WORTHWHILE:
            return f"{training}\nIt may make evaluation cheaper; more episodes would tell."
        return f"{training}\nIt shows no saving in evaluating the pilot's policy."

    def __str__(self) -> str:
        seeding = "a seed repeats an episode" if self.repeatable else "NOT repeatable: draw from self.np_random"
        starts = "the same start in both" if self.same_starts else "the two start in different states"
        split, measured = self.split, tuple(self.correlation[1:]) != (-1, 1)
        none = "none found in rewards, endings or next states" if self.compared else "not measured"
        lines = {
            "Checks": f"the spaces match; {self.state_setting}",
            "Seeding": f"{seeding}; {starts}",
            "Cost ratio": f"{self.cost_ratio:.3g} simulator steps for one high-fidelity step",
            "Correlation": correlation_text(self.correlation) + ", of scores with equal seeds" * measured,
            "Differences": "\n".join(map(str, self.differences)) or none,
            "Scores": f"{self.scores[0]:.5g} in the real system and {self.scores[1]:.5g} in it, with equal seeds",
            "Expected saving": f"{split.saving:.2f} times less variance of a value (at least {self.least_saving:.2f})",
            "Best split": f"{split.high:,} high-fidelity and {split.low:,} simulator episodes, costing {self.plan:,}",
            "Verdict": self.verdict,
        }
        unmeasured = () if measured else ("Expected saving", "Best split")
        return listing(self.simulator, {name: text for name, text in lines.items() if name not in unmeasured})


@dataclass(frozen=True)
class Pilot:
    episodes: int
    steps: int
    findings: list[Findings]
    history_advice: int = 0  # a length for the task's history, where the cheap data calls for a longer one

    def __str__(self) -> str:
        title = f"The pilot spent {self.episodes:,} high-fidelity episodes ({self.steps:,} steps)."
        advice = f"The past helps to predict the next step. Try history={self.history_advice}."
        return "\n".join([title, *map(str, self.findings), *[advice] * bool(self.history_advice)])


def pilot(
    learner: Learner,
    folder: str | PathLike[str] | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    *,
    plan: int = PILOT_PLAN,
    cost_ratio: float | None = None,
) -> Pilot:
    """Check the task's simulators, then compare them with a few high-fidelity episodes, 10 by default.

    The episodes follow a policy trained on the simulator. The learner keeps them and fits them, so `learn`
    goes on from there. `folder` gets the journal, a checkpoint and pilot.json. The split is for a
    budget of `plan` high-fidelity episodes. `cost_ratio` replaces the ratio of the measured times.
    """
    task, ledger, checkpoint = learner.task, learner.ledger, None if folder is None else Path(folder) / CHECKPOINT
    if task.high is None or not task.simulators:
        raise InputError("A pilot compares two environments. Give the task both high= and low=.")
    budget = Budget.beyond(ledger, PILOT_EPISODES if episodes is None else episodes, steps, seconds)
    if budget.spent(ledger):
        raise InputError("A pilot needs a budget of at least one high-fidelity step.")
    plan = checked("plan", plan, int, 1)
    cost_ratio = None if cost_ratio is None else checked("cost_ratio", cost_ratio, float, 1e-9, 1e15)
    if checkpoint is not None:
        refuse_used(checkpoint.parent)
    trials = [_Trial(learner, simulator) for simulator in task.simulators]
    task.check_state_map(learner.seed)
    learner.prepare()
    if learner.values is None and (learner.has_cheap_data or task.controller):
        learner.fit()

    held, before = len(learner.target), replace(ledger)
    _keep(learner, checkpoint)
    with nullcontext() if checkpoint is None else journalled(learner, checkpoint.parent):
        while not budget.spent(ledger):
            for trial in trials:
                trial.play(episode_stream(learner.seed, ledger.high_episodes, ledger.failures))
            learner.play(budget)
    _keep(learner, checkpoint)
    real, count = learner.target[held:], ledger.high_episodes - before.high_episodes
    # An episode that the budget may have cut short has no score to compare.
    whole = count - (not budget.allows_step(ledger) and not real.terminated[-1])
    step_seconds = (ledger.high_seconds - before.high_seconds) / len(real)
    findings = [trial.findings(real, whole, step_seconds, plan, cost_ratio) for trial in trials]
    result = Pilot(count, len(real), findings, learner.history_advice)
    if checkpoint is not None:
        write_json(checkpoint.with_name(PILOT), plain(result) | {"verdicts": [found.verdict for found in findings]})
    _keep(learner.fit(), checkpoint)
    return result


def _keep(learner: Learner, checkpoint: Path | None) -> None:
    if checkpoint is not None:
        learner.save(checkpoint)


class _Trial:
    """One simulator's side of the pilot. Making it runs the checks that need no expensive step."""

    def __init__(self, learner: Learner, simulator: Simulator):
        self.learner, self.simulator = learner, simulator
        self.episodes: list[Samples] = []
        self.seconds = 0.0
        own = [low for low in getattr(learner, "lows", []) if low.simulator is simulator]
        domain = learner.domain if learner.task.state_map is None else Domain(learner.task, mapped=True)
        self.low = own[0] if own else LowFidelity(learner, domain, simulator, simulator.role)
        self.probe, self.modelled = self.low.probe, bool(own)

    def play(self, rng: np.random.Generator) -> None:
        learner = self.learner
        policy = learner.collector(real=False) if learner.task.state_map is None else self._mapped_policy
        started = time.perf_counter()
        self.episodes.append(stacked(list(self.simulator.episode(policy, rng))))
        self.seconds += time.perf_counter() - started
        self.low.spend(len(self.episodes[-1]))

    def findings(self, real: Samples, whole: int, step_seconds: float, plan: int, cost_ratio: float | None) -> Findings:
        task, simulated = self.learner.task, Samples.join(self.episodes)
        scores = task.scores(real)[: whole or 1], task.scores(simulated)[: whole or 1]
        correlation = correlation_interval(scores[0][:whole], scores[1][:whole])
        cost_ratio = cost_ratio or step_seconds / (self.seconds / len(simulated))
        weakest = 0.0 if correlation.low <= 0 <= correlation.high else min(abs(correlation.low), abs(correlation.high))
        real = task.low_samples(real)
        found = self._differences(real)
        return Findings(
            self.simulator.role,
            self.probe.verdict,
            self.probe.hidden_state,
            found is not None,
            self.probe.repeatable,
            bool(np.allclose(real.first_states, simulated.first_states)),
            cost_ratio,
            correlation,
            found or [],
            allocate(correlation.estimate, cost_ratio, plan),
            allocate(weakest, cost_ratio, plan).saving,
            plan,
            (float(scores[0].mean()), float(scores[1].mean())),
        )

    def _differences(self, real: Samples) -> list[Difference] | None:
        """None if the simulator cannot repeat the real steps."""
        learner, low, rng = self.learner, self.low, np.random.default_rng([self.learner.seed, _STREAM])
        if self.probe.settable:
            real = real[shown_in_full(self.simulator.env, real.states)]
            real = real[:: 1 + max(len(real) // _MOST_STEPS, real.states.size // _MOST_NUMBERS)]
            draws = low.sample(real.states.repeat(_DRAWS, 0), real.actions.repeat(_DRAWS, 0), rng)
        elif isinstance(learner, Composed) and self.modelled and isinstance(learner.transfer, Looping):
            if learner.transfer.worlds.labelled:
                return None
            draws = learner.transfer.cheap.modelled(low).repeated(real, _DRAWS, rng)
        elif isinstance(learner, Composed) and self.modelled and not learner.history_advice:
            by, draws, _, agrees = pair(low, learner.solver, real, _DRAWS, rng)
            if agrees or by is By.SEED:
                return [] if agrees else None
            draws = draws[np.arange(len(draws)).repeat(_DRAWS * len(real) // len(draws))]
        else:
            return None
        return differences(real, draws, low.domain.layout, low.domain.actions)

    def _mapped_policy(self, states: np.ndarray) -> np.ndarray:
        """Behind a state map, the learner's policy for the simulator's states."""
        learner = self.learner
        return learner.behaviour(states, *(learner.low_policy() or (None, self.low.domain)))

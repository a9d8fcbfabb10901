"""The transfer of a task with a controller, a history or limits.

A simulator with hidden state cannot repeat a real step. So a model of the plant is learned from whole cheap episodes,
the real ones correct it, and the policy is trained across what they leave open.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.intervals import Interval
from mftorch.models.q.network import Network
from mftorch.solvers.choice import SOLVERS, Choice, choose
from mftorch.solvers.correcting_ppo import CorrectingPPO
from mftorch.solvers.departure import Shares, Trials
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.operating import Operating
from mftorch.solvers.playing import Playing
from mftorch.solvers.ppo import PPO
from mftorch.solvers.shield import Shield
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.tasks.domain import LoopDomain
from mftorch.transfer.cheap_episodes import CheapEpisodes
from mftorch.transfer.effects import Support
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.pairing import SURPRISE
from mftorch.transfer.plant_worlds import PlantWorlds
from mftorch.transfer.transfer import Transfer
from mftorch.worlds.closed_loop import TrainingLoop
from mftorch.worlds.replayed import ReplayedWorld
from mftorch.worlds.world import World

SHARE, LEAD, NOISE, TRIED = "controller/share", "controller/lead", "exploration/noise", "exploration/share"
VIOLATIONS, INTERVENTIONS = "safety/violations", "safety/interventions"
_FIRST_SHARE, _GROWTH = 0.5, 0.25  # the most that is used of a correction, and what each round of real trials adds
_BEYOND = 2.0  # times the share that was tried
_PENALTY, _EFFORT = 30.0, 0.02  # of a step's reward's spread
_REGROWTH = 3  # by this factor the real steps grow between two fresh starts of the solver
_OFTEN = 0.25  # of the real episodes
_MOST_DITHER = 2.0  # times epsilon, in units
_PROBING = 0.01, 0.035  # units of noise, while the actions' effect is unknown
_BLIND = 0.7  # units of noise, with nothing at all to go by
_MODEL_STEPS = {"ppo": 600_000, "q_lambda": 600_000, "td3": 30_000}


def loop_choice(learner: Owner, lows: list[LowFidelity], solver: str | None, steps: int | None) -> Choice:
    """The solver plays in a model, so the cheap budget only says how much the simulators may be stepped."""
    domain = LoopDomain(learner.task)
    if solver not in (None, *_MODEL_STEPS) or not isinstance(learner.q, Network):
        raise InputError(
            "controller, safe, history and max_action_change need q=network, and one of the solvers "
            f"{', '.join(_MODEL_STEPS)}."
        )
    if learner.task.layout.discrete.all() and not lows:
        raise InputError(
            "With discrete observations, controller, safe, history and max_action_change need a simulator."
        )
    solver = solver or ("ppo" if domain.actions.continuous else "q_lambda")
    return choose(learner, domain, lows[0].cost if lows else None, solver, steps)


class Improved(NamedTuple):
    policy: LoopPolicy
    collecting: LoopPolicy
    promise: np.ndarray | None  # the scores of the latter's episodes in the model


class Looping(Transfer):
    """`cheap` holds the cheap data. `plain` is the transfer that the task would have without its loop, whose world
    stands in where the model cannot follow the simulator. Unless `cautious`, no real step is heeded, as a baseline."""

    def __init__(
        self, learner: Owner, solver: str, cheap: CheapEpisodes, plain: Callable[[Solver], Transfer], cautious: bool
    ):
        kind = CorrectingPPO if solver == PPO.name and cheap.loop.controlled else SOLVERS[solver]
        super().__init__(learner, kind(learner, LoopDomain(learner.task), _MODEL_STEPS[solver], True))
        self.cheap, self.loop, self.cautious = cheap, cheap.loop, cautious
        self.plain = cache(lambda: plain(cheap.unsolved))
        self.unit: np.ndarray | None = None  # it is fixed at the first solve, since the networks are kept
        self.solved_from = 0  # the real steps held when the solver last started afresh
        self.rows = 0, 0  # of the real steps that the latest fit used

    def prepare(self) -> None:
        self.cheap.prepare()

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        raise InputError("With controller, safe, history or max_action_change, update must return its parent's policy.")

    def improved(self, target: Samples, earlier: LoopPolicy | None, rng: np.random.Generator) -> Improved:
        """The round's policy may be the `earlier` one."""
        learner, loop, cheap = self.learner, self.loop, self.cheap
        target, held = target if self.cautious else target[:0], len(learner.experience)
        learner.metrics |= self._safety()
        cheap.identify(target, rng.spawn(1)[0])
        self.rows = held - len(target), held
        self.worlds = worlds = PlantWorlds(cheap, target)
        policy = collecting = LoopPolicy(loop, cheap.unit(target) if self.unit is None else self.unit)
        if worlds.blank:
            return Improved(policy, replace(policy, dither=0.0 if loop.controlled else _BLIND), None)
        training, testing = worlds.pair(replace(policy, base=self.solver.policy), self.plain, self.cautious, rng)
        trials, least = Trials(testing, policy, worlds.horizon, worlds.margin, rng), 0.0
        crossing = self._often_crossed(target)
        guarded = loop.controlled and self.cautious
        support = worlds.support(rng) if guarded else Support()
        if doubt := guarded and (support.doubt or _overstated(trials, crossing)):
            least = self._least_dither(policy) if len(target) else 0.0
            self._tell(0.0, 0.0, Interval(0.0, 0.0, 0.0), doubt)
        else:
            policy = collecting = self._solved(training, trials, rng)
            if cheap.follow(policy, rng.spawn(1)[0]) and isinstance(training, ReplayedWorld):
                return self.improved(target, earlier, rng)
            if not loop.controlled:
                trials = Trials(testing, policy, worlds.horizon, worlds.margin, rng)
            elif self.cautious:
                earlier = None if self._went_badly() else earlier
                most = Shares(self._most_share(), 1.0 if support.cheap else self._proven_share())
                policy, lead, collecting = trials.departed(policy, earlier, most, crossing)
                self._tell(policy.share, collecting.share, lead, "The evidence supports no departure")
        collecting, outcome = trials.dithered(collecting, least, _MOST_DITHER * learner.settings.epsilon)
        learner.metrics[NOISE] = collecting.dither * _relative(collecting)
        return Improved(policy, collecting, outcome.scores)

    @cached_property
    def worlds(self) -> PlantWorlds:
        """As the latest fit left them."""
        return PlantWorlds(self.cheap, self.learner.experience.samples[slice(*self.rows)])

    def collector(self, policy: LoopPolicy, counted: bool) -> Operating:
        """With its noise, and within the limits as far as the model can tell."""

        def intervened() -> None:
            self.learner.ledger.interventions += counted

        def shield(rng: np.random.Generator) -> Shield | None:
            world = None if self.loop.safe is None else self.worlds.futures(rng)
            return None if world is None else Shield(policy, world, self.worlds.margin, intervened, rng)

        return Operating(policy, policy.dither, shield)

    def _solved(self, world: World, trials: Trials, rng: np.random.Generator) -> LoopPolicy:
        loop, steps = self.loop, trials.usual.steps
        self.unit, held = trials.baseline.unit, self.rows[1] - self.rows[0]
        if self.solver.policy is None:
            self.solved_from = held
        elif loop.controlled and isinstance(self.solver, Playing) and held >= _REGROWTH * self.solved_from > 0:
            # Networks keep the habits of an early, poor model (Nikishin et al., 2022). The last policy still competes.
            self.solver.restart(self.learner.seed + held)
            self.solver.policy, self.solved_from = None, held
        spreads = (
            np.hypot(part.rewards.std(), 0.1 * part.rewards.mean()) for part in (steps, *self.cheap.sources.values())
        )
        spread = float(next(filter(None, spreads), 1.0))  # the baseline may never be paid
        training = TrainingLoop(world, loop, self.unit, _PENALTY * spread, trials.margin, _EFFORT * spread)
        if self.solver.policy is None and not isinstance(world, ReplayedWorld):
            self.solver.steps = self.cheap.budget
        return LoopPolicy(
            loop, self.unit, self.solver.improve(Problem(steps[:0], np.zeros(0), training), rng.spawn(1)[0])
        )

    def _most_share(self) -> float:
        """A departure must prove itself on the real system before it grows."""
        if (last := max(self._last(SHARE), self._last(TRIED))) and self._went_badly():
            return last / 2
        return min(_FIRST_SHARE + _GROWTH * sum(bool(row.get(TRIED)) for row in self.learner.history), 1.0)

    def _proven_share(self) -> float:
        """Brief noise does not show what a lasting departure does. So a model that rests on the real steps alone is
        followed only a little beyond the departures that the last episodes made."""
        return 0.0 if self._went_badly() else _BEYOND * self._last(TRIED)

    def _least_dither(self, policy: LoopPolicy) -> float:
        """A model that does not know the actions' effect cannot say what noise is harmless, but real episodes can."""
        if self._went_badly():
            return 0.0
        return float(np.clip(2 * self._last(NOISE) / _relative(policy), *_PROBING))

    def _often_crossed(self, target: Samples) -> bool:
        """One unlucky episode is no reason to give up return."""
        crossed = np.bincount(target.episode, self.loop.crossed(target.next_states)) > 0
        return bool(crossed.sum() >= max(2, _OFTEN * len(crossed)))

    def _went_badly(self) -> bool:
        """Whether the last episodes paid less than was promised, or left the limits twice as often as those before."""
        metrics, steps, crossed = self.learner.metrics, self._last("budget/target_samples"), self._last(VIOLATIONS)
        worse = (metrics.get(VIOLATIONS, 0) - crossed) * steps > 2 * crossed * (len(self.learner.experience) - steps)
        return bool(worse or metrics.get(SURPRISE, 0) < 0)

    def _last(self, metric: str) -> float:
        return self.learner.history[-1].get(metric, 0.0) if self.learner.history else 0.0

    def _safety(self) -> dict[str, float]:
        learner = self.learner
        if self.loop.safe is None:
            return {}
        crossed = int(self.loop.crossed(learner.experience.samples.next_states).sum())
        return {VIOLATIONS: crossed, INTERVENTIONS: learner.ledger.interventions}

    def _tell(self, share: float, tried: float, lead: Interval, doubt: str) -> None:
        self.learner.metrics |= {SHARE: share, TRIED: tried}
        self.learner.metrics |= {LEAD: lead.estimate, f"{LEAD}_low": lead.low, f"{LEAD}_high": lead.high}
        self.learner.progress.say(
            f"The policy makes {share:.0%} of its corrections. The model expects it to lead the controller by "
            f"{lead.estimate:.4g} ({lead.low:.4g} to {lead.high:.4g})."
            if share
            else f"{doubt}, so the policy is the controller."
        )
        if tried and tried != share:
            self.learner.progress.say(f"Further learning episodes try {tried:.0%} of the corrections.")

    def state_dict(self) -> dict[str, Any]:
        return self.cheap.state_dict() | {"unit": self.unit, "rows": self.rows, "solved_from": self.solved_from}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cheap.load_state_dict(state)
        vars(self).pop("worlds", None)
        self.solved_from = state["solved_from"]
        self.unit, self.rows = None if state["unit"] is None else np.asarray(state["unit"]), tuple(state["rows"])


def _overstated(trials: Trials, crossing: bool) -> str | None:
    """A model that wrongs the controller would find a lead in curing a fault that is not there."""
    if crossing or trials.usual.crossed.mean() <= _OFTEN:
        return None
    return "The model has the controller leave the limits more often than real episodes have shown"


def _relative(policy: LoopPolicy) -> float:
    """Its unit, as a share of the actions' range."""
    return float(policy.unit.sum() / (policy.loop.high - policy.loop.low).sum())

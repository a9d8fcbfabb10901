"""The loop of the solvers that train on fresh rollouts."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.samples import Samples
from mftorch.errors import NumericalError
from mftorch.models.adam import Adam
from mftorch.models.devices import release_memory, training
from mftorch.models.q.layers import Inputs, Layers, Scale
from mftorch.models.q.network import Network
from mftorch.solvers.schedule import Schedule
from mftorch.solvers.solver import Owner, Problem, Solver, Trained
from mftorch.tasks.domain import Domain
from mftorch.tasks.system import ENDLESS
from mftorch.worlds.rollouts import Lanes, scores
from mftorch.worlds.world import World

_MOST_NUMBERS = 4_000_000  # in the states of one rollout
_SCORING_SHARE, _LEAST_SCORED, _MOST_SCORED = 0.08, 3, 128
_CHEAP_FACTOR = 8  # a world whose steps cost next to nothing is given this many times longer to improve
_SHORTEST_STRETCH = 16  # steps of one lane in a rollout
_LONGEST_SCORED = 2000  # steps, where episodes have no horizon
_FINALISTS, _RUN_OFF_SHARE, _CHECK_SHARE = 4, 0.03, 0.04
_FACTS = "round", "played", "length", "untrained", "restarted"
_COOLING_STAGES = 36  # while the rate falls, the budget would hold this many stages


class Playing(Solver):
    """Trains in stages. Each starts new episodes and ends by scoring the greedy policy, so a solve that is resumed
    between two stages goes on exactly as it would have. A run-off among the best policies picks the result."""

    plays, needs_world, cover_steps = True, True, 10_000
    rows: ClassVar[int]  # steps in a rollout
    most_lanes: ClassVar[int] = 128
    first_stage: ClassVar[int]  # steps; stages grow to `last_stage`
    last_stage: ClassVar[int]
    least_steps: ClassVar[int]  # for each input and each part of an action, before an adaptive solve may stop
    later_steps: ClassVar[int]  # the most that a later round takes
    exploring_starts: ClassVar[float] = 0.0  # their share of the episodes
    twins: ClassVar[int] = 1  # episodes that share a seed
    restart_loss: ClassVar[float] = math.inf  # a later round that ends having `lost` this much leads to a fresh start

    def __init__(self, learner: Owner, domain: Domain, steps: int, adaptive: bool = False):
        super().__init__(learner, domain, steps, adaptive)
        assert isinstance(learner.q, Network)
        self.q = learner.q
        self.device, self.inputs, self.scale = learner.device, Inputs(domain.layout, learner.device), Scale()
        self.cover_steps = min(self.cover_steps, max(steps // 8, 50))
        self.schedule: Schedule | None = None  # of the solve under way
        self.round: list[int] = []  # which fit that solve belongs to
        self.finalists: list[tuple[int, Trained]] = []  # the best policies so far, by the number of their scoring
        self.played, self.length = 0, 0.0  # the steps of all solves, and the mean length of a scored episode
        self.untrained = 0.0  # the first solve's worst score
        self.restarted = False  # the networks have been made again
        with training(learner.seed, self.device):
            self.networks = self.build()

    @abstractmethod
    def build(self) -> dict[str, nn.Module | Adam]:
        """Make the networks and their optimisers. What is returned is saved."""

    def begin(self, lanes: Lanes) -> None:
        """A stage begins."""

    @abstractmethod
    def act(self, states: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The actions to play, and (N, C) notes on them for `train`."""

    @abstractmethod
    def train(self, rollout: Samples, problem: Problem, rate: float, rng: np.random.Generator) -> Tensor:
        """Learn from a rollout at this share of the full learning rate, and return the last loss."""

    @abstractmethod
    def snapshot(self) -> Trained:
        """The greedy policy as it stands."""

    def finish(self, policy: Trained, problem: Problem, rng: np.random.Generator) -> Trained:
        """Complete the policy that won the run-off."""
        return policy

    def solve(self, problem: Problem, rng: np.random.Generator) -> Trained:
        learner, world, first = self.learner, problem.world, self.policy is None
        assert world is not None
        now = [len(learner.history), len(learner.experience)]
        if self.schedule is None or self.round != now:
            total = self.steps if first else min(self.steps, self.later_steps)
            self.schedule = Schedule(int(rng.integers(2**62)), total, self.adaptive or not first, problem.spent * first)
            self.round, self.finalists = now, []
            self._restart_if_stuck()
        schedule = self.schedule
        try:
            while schedule.spent < schedule.end:
                self._stage(problem, world, schedule)
                release_memory()
                learner.progress.savable(exact=True)
            policy, score = self._run_off(world, schedule)
            with training(schedule.seed, self.device):
                policy = self.finish(policy, problem, np.random.default_rng(schedule.seed))
        finally:
            learner.progress.close()
        if first:
            self.steps, self.adaptive, self.untrained = schedule.total, False, min(schedule.scores)
        self.schedule, self.finalists = None, []
        learner.metrics |= {"solver/return": score, "solver/steps": schedule.spent}
        return policy

    def lost(self, score: float) -> float:
        """The share of all that has been gained in any round's world which this score falls short of."""
        best = max((row.get("solver/return", score) for row in self.learner.history), default=score)
        return (best - score) / (best - self.untrained) if best > self.untrained else 0.0

    def _restart_if_stuck(self) -> None:
        """Habits that no longer work can hold a policy in a poor optimum (Nikishin et al., 2022). Fresh networks are
        tried once, since the world may simply pay less. The last policy still competes with theirs."""
        history = self.learner.history
        if history and not self.restarted and self.lost(history[-1].get("solver/return", math.inf)) > self.restart_loss:
            self.restart(self.learner.seed + 1)

    def restart(self, seed: int) -> None:
        self.inputs, self.scale, self.restarted = Inputs(self.domain.layout, self.device), Scale(), True
        with training(seed, self.device):
            self.networks = self.build()

    def score(self, world: World, policy: Trained, steps: float, seed: int) -> tuple[np.ndarray, int]:
        """The scores of about as many greedy episodes as `steps` steps pay for, and the steps that they took."""
        return self._scores(world, lambda states: self.domain.greedy(states, policy), steps, seed)

    def checked(self, world: World, act: Callable[[np.ndarray], np.ndarray], seed: int) -> np.ndarray:
        """The scores of a way of acting, over as many episodes as a check after a solve may take."""
        return self._scores(world, act, _CHECK_SHARE * min(self.steps, self.later_steps), seed, _LEAST_SCORED)[0]

    def longest(self, world: World) -> int:
        """The steps after which a scored episode is cut."""
        return min(world.horizon or _LONGEST_SCORED, self.last_stage // 2)

    def _scores(
        self, world: World, act: Callable[[np.ndarray], np.ndarray], steps: float, seed: int, least: int = 1
    ) -> tuple[np.ndarray, int]:
        longest = self.longest(world)
        # Episodes may have grown longer since the last scoring.
        length = max(self.length or longest, min(longest, 1000) / 3)
        count = int(np.clip(steps / length, _LEAST_SCORED if steps > length else least, _MOST_SCORED))
        return scores(world, self.domain, act, count, longest, seed)

    def refutes(self, policy: Trained, problem: Problem, bias: float, rng: np.random.Generator) -> bool:
        if problem.world is None or math.isinf(bias):
            return False
        steps, seed = _RUN_OFF_SHARE * min(self.steps, self.later_steps), int(rng.integers(2**62))
        own, other = (self.score(problem.world, one, steps, seed)[0].mean() for one in (self.latest, policy))
        reach = {"mean": 1.0, "discounted": 1 / (1.0001 - self.domain.gamma)}.get(self.domain.task.score, math.inf)
        return bool(own - other > 2 * bias * min(self.length, reach))  # the world may misjudge both

    def note_loss(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise NumericalError("The solver's values are no longer finite. Check the network and the rewards.")
        self.learner.metrics["train/loss"] = float(loss.detach())

    def rollout_rows(self, horizon: int | None = None) -> int:
        """The steps of a rollout, among episodes of at most this length."""
        return min(self.rows, max(64, _MOST_NUMBERS // self.inputs.width))

    def layers(self, outputs: int, kind: str) -> Layers:
        return self.q.layers(self.inputs.width, outputs, kind).to(self.device)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def frozen_inputs(self) -> Inputs:
        return copy(self.inputs)

    def minibatches(self, tensors: tuple[Tensor, ...], size: int, epochs: int) -> Iterator[tuple[Tensor, ...]]:
        count = len(tensors[0])
        for _ in range(epochs):
            order = torch.randperm(count, device=self.device)
            yield from zip(*(part[order].tensor_split(max(1, count // size)) for part in tensors), strict=True)

    def _stage(self, problem: Problem, world: World, schedule: Schedule) -> None:
        rng, progress = np.random.default_rng([schedule.seed, schedule.spent]), self.learner.progress
        size = int(np.clip(schedule.spent // 4, self.first_stage, self.last_stage))
        if schedule.rate < 1:
            size = min(size, max(schedule.total // _COOLING_STAGES, self.first_stage, 16 * int(self.length)))
        if not schedule.marks and self.policy is not None:
            self._judge(world, schedule, self.policy, size)  # so that a later round must beat the last one's policy
        # A lane must have time to reach the end of a long episode.
        most = int(np.clip(self.last_stage // min(world.horizon or self.length or 1, ENDLESS), 1, self.most_lanes))
        rows = self.rollout_rows(world.horizon)
        most = min(most, max(1, rows // _SHORTEST_STRETCH))
        if most > self.twins:
            most -= most % self.twins
        lanes = Lanes(world, self.domain, most, self.exploring_starts, rng, self.twins)
        if self.policy is not None and not lanes.exploring:
            # A trained policy fails late in an episode if at all, so the lanes must have the time to get there.
            size = max(size, min(len(lanes) * int(min(2 * self.length, self.longest(world))), self.last_stage))
        goal = schedule.spent + size
        self.begin(lanes)
        while schedule.spent < min(goal, schedule.end):
            with torch.inference_mode():
                rollout = lanes.run(lambda states: self.act(states, rng), min(rows, schedule.end - schedule.spent))
            if len(rollout) > 1:
                with training(int(rng.integers(2**62)), self.device):
                    self.note_loss(self.train(rollout, problem, schedule.rate, rng))
            self._spend(schedule, max(len(rollout), 1))
            progress.playing(self.title, schedule.spent, schedule.total)
            if schedule.spent < min(goal, schedule.end):
                progress.savable(exact=False)
        self._judge(world, schedule, self.snapshot(), size)

    def _judge(self, world: World, schedule: Schedule, policy: Trained, stage: int) -> None:
        found, steps = self.score(world, policy, _SCORING_SHARE * stage * (2 if world.batched else 1), schedule.seed)
        self._spend(schedule, steps)
        self.length = max(steps / len(found), 0.5 * self.length)
        actions = self.domain.actions
        size = self.inputs.width + (actions.size if actions.continuous else max(2, math.isqrt(len(actions))))
        least = self.least_steps * min(max(size, 3), 20) * (_CHEAP_FACTOR if world.batched else 1)
        schedule.note(found, least if self.policy is None else min(least, self.later_steps) // 4)
        earlier = sorted(self.finalists, key=lambda finalist: schedule.scores[finalist[0]])[1 - _FINALISTS :]
        self.finalists = [*earlier, (len(schedule.scores) - 1, policy)]
        self.learner.progress.scored(self.played, float(found.mean()))

    def _run_off(self, world: World, schedule: Schedule) -> tuple[Trained, float]:
        """Fresh episodes undo the luck of having been picked. The latest policy has learned from the most steps,
        rare events among them, so an earlier one must lead it by more than a standard error."""
        (_, last), score = self.finalists[-1], schedule.scores[-1]
        rivals = [last, *(policy for number, policy in self.finalists[-2::-1] if schedule.scores[number] > score)]
        if len(rivals) == 1:
            return last, score
        share = max((schedule.total - schedule.spent), _RUN_OFF_SHARE * schedule.total) / len(rivals)
        results, best = [self.score(world, policy, share, schedule.seed + 1) for policy in rivals], 0
        self._spend(schedule, sum(steps for _, steps in results))
        for index, (found, _) in enumerate(results):
            lead = found - results[best][0]
            best = index if lead.mean() > (best == 0) * lead.std() / len(lead) ** 0.5 else best
        return rivals[best], float(results[best][0].mean())

    def _spend(self, schedule: Schedule, steps: int) -> None:
        schedule.spent += steps
        self.played += steps

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "networks": {name: dict(part.state_dict()) for name, part in self.networks.items()},
            "inputs": self.inputs.state_dict(),
            "scale": vars(self.scale),
            "schedule": self.schedule and asdict(self.schedule),
            "finalists": [(number, policy.state_dict()) for number, policy in self.finalists],
            "facts": {name: getattr(self, name) for name in _FACTS},
        }

    def load_state_dict(self, state: dict[str, Any], restore: Callable[[dict[str, Any]], Trained]) -> None:
        super().load_state_dict(state, restore)
        for name, part in self.networks.items():
            (part.restore if isinstance(part, Layers) else part.load_state_dict)(state["networks"][name])
        self.inputs.load_state_dict(state["inputs"])
        self.scale, self.schedule = Scale(**state["scale"]), state["schedule"] and Schedule(**state["schedule"])
        self.finalists = [(number, restore(policy)) for number, policy in state["finalists"]]
        vars(self).update({name: state["facts"][name] for name in state["facts"].keys() & _FACTS})

"""What to learn, and from what."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import gymnasium as gym
import numpy as np

from mftorch.data.samples import Samples
from mftorch.data.tables import read_transitions
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, suggestion
from mftorch.settings import CONTINUOUS_GAMMA, GAMMA, checked
from mftorch.tasks import wrappers
from mftorch.tasks.actions import MAX_ACTIONS, ActionCodec, Levels, ListedActions
from mftorch.tasks.continuous import ContinuousActions, is_bounded
from mftorch.tasks.controller import Controller
from mftorch.tasks.encoding import encode_transitions, require_same_actions, require_same_observations
from mftorch.tasks.equations import Equations
from mftorch.tasks.loop import Loop
from mftorch.tasks.masks import ReportedMasks
from mftorch.tasks.observations import ObservationCodec, Periodic
from mftorch.tasks.parallel import ParallelSimulator
from mftorch.tasks.parameters import Declared, Parameters, Ranges
from mftorch.tasks.reward import KnownReward
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.sources import Rollout, Sources, named_sources
from mftorch.tasks.spaces import infer_actions, infer_observation_space
from mftorch.tasks.system import EnvLike, System, make_env
from mftorch.tasks.vector import FirstCopy

MAX_ROWS = 5_000_000
MAX_WORKERS = 256
SCORES = ("total", "discounted", "mean")


class Task:
    """An expensive system, and the cheap data that may help with it. Making a task spends no step.

    Args:
        high: The expensive environment, as a Gymnasium id, an environment or a factory.
        low: A simulator in the same forms or as a vector environment, or a list of them.
        sources: Transitions, files, Rollouts or environments; a dict gives them names.
        target: Transitions of the expensive system that already exist, or their file.
        parameters: The range (least, most) in which to calibrate each of these arguments of a simulator's or a
            source's factory. Its own defaults are the nominal values.
        reward: `reward(observation, action, next_observation)`, where that is known. It pays every cheap step.
        controller: Takes an observation to the action of the rule in use. Its `reset()`, if it has one, is called
            before each episode. Learning starts from it, and departs from it as far as the evidence supports.
        safe: Takes an observation to false where the real system must not go.
        history: How many past observations and actions the policy sees.
        max_action_change: The most by which an action may change in one step: one number, or one for each part.
        gamma: The discount; by default 0.99, or 0.995 with continuous actions.
        state_map: Takes a high-fidelity observation to the simulator's.
        action_levels: A grid for Box actions: a number of levels, a list, or one list a dimension. Without one
            they are continuous.
        action_mask: Takes an observation to one boolean an action, true where it is legal.
        periodic: The period of each column that wraps around, by name or index.
        observation_names: A name for each column of the flattened observation.
        observation_space, action_space: For logs with no environment; inferred if absent.
        horizon: Cuts episodes after this many steps.
        score: How an evaluation episode is scored: its `total`, `discounted` or `mean` reward.
        eval_episodes: How many episodes a run spends on scoring a policy, unless it is told otherwise.
        workers: How many processes step each simulator and each source that is rolled out. `high` stays in this one.

    An environment can declare `action_levels`, `periodic` and `observation_names` in its `metadata`.
    """

    equations: Equations | None = None  # a LogsTask can have them

    def __init__(
        self,
        high: EnvLike | None = None,
        low: EnvLike | Sequence[EnvLike] | None = None,
        sources: Sources | None = None,
        *,
        target: Transitions | str | PathLike[str] | None = None,
        parameters: Ranges | None = None,
        reward: Callable[[Any, Any, Any], float] | None = None,
        controller: Callable[[Any], Any] | None = None,
        safe: Callable[[Any], Any] | None = None,
        history: int = 0,
        max_action_change: float | Sequence[float] | None = None,
        gamma: float | None = None,
        state_map: Callable[[Any], Any] | None = None,
        action_levels: Levels | None = None,
        action_mask: Callable[[Any], Any] | None = None,
        periodic: Periodic | None = None,
        observation_names: Sequence[str] | None = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
        horizon: int | None = None,
        score: str = "total",
        eval_episodes: int = 0,
        workers: int = 1,
    ):
        gamma = None if gamma is None else checked("gamma", gamma, float, 0, 1)
        self.horizon = None if horizon is None else checked("horizon", horizon, int, 1)
        self.eval_episodes = checked("eval_episodes", eval_episodes, int, 0)
        self.workers = checked("workers", workers, int, 1, MAX_WORKERS)
        if score not in SCORES:
            raise InputError(f"There is no score '{score}'. {suggestion(str(score), SCORES)}")
        for name, function in (("state_map", state_map), ("action_mask", action_mask)):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function of one observation, not {type(function).__name__}.")
        if reward is not None and not callable(reward):
            raise InputError(f"reward must be a function, not {reward!r}. In a config, write it as module:function.")
        if reward is not None and state_map is not None:
            raise InputError("reward takes real observations, so it cannot pay a simulator behind a state_map.")
        self.score, self.state_map, self.action_mask = score, state_map, action_mask
        declared = Declared(parameters)

        given = named_sources(sources)
        target = read_transitions(target) if isinstance(target, str | PathLike) else target
        logs = [log for log in (target, *given.values()) if isinstance(log, Transitions) and len(log)]
        env = None if high is None else make_env(high, "high")
        facts = {} if env is None else env.metadata
        if env is not None:
            # Bounds of the user's own stand in for those that a Box of actions lacks.
            own = wrappers.action_space(env)
            unbounded = isinstance(own, gym.spaces.Box) and not is_bounded(own) and action_space is not None
            observation_space, action_space = env.observation_space, action_space if unbounded else own
        if (observation_space is None or action_space is None) and not logs:
            raise InputError("A task needs an environment (high=), logs (target=), or both of its spaces.")
        if observation_space is None:
            observation_space = infer_observation_space(logs)
            observation_names = observation_names or logs[0].columns
            periodic = periodic or logs[0].periodic
        if inferred := action_space is None:
            action_space, seen = infer_actions(logs)
            action_levels = seen if action_levels is None or seen is None else action_levels
        names = observation_names or facts.get("observation_names")
        self.observations = ObservationCodec(observation_space, names, periodic or facts.get("periodic"))
        self.actions = _action_codec(
            action_space, facts.get("action_levels") if action_levels is None else action_levels
        )
        self.actions.inferred = inferred and logs[0].action_space is None
        if self.actions.continuous and action_mask is not None:
            raise InputError("action_mask needs a list of actions, and these are continuous. Give action_levels.")
        self.gamma = gamma if gamma is not None else CONTINUOUS_GAMMA if self.actions.continuous else GAMMA
        self.layout = self.observations.layout
        self.masks = self._masks(self.observations)
        self.reward = None if reward is None else KnownReward(reward, self.observations, self.actions)

        self.controller = None if controller is None else Controller(controller, self.observations, self.actions)
        self.loop = None
        if history != 0 or any(part is not None for part in (controller, safe, max_action_change)):
            if state_map is not None:
                raise InputError(
                    "controller, safe, history and max_action_change work on real observations, so they cannot go "
                    "with a state_map. Wrap the simulator so that it shows what the real system does."
                )
            self.loop = Loop(self, safe, history, max_action_change)

        self.high = None
        if env is not None:
            require_same_actions(env.action_space, self.actions, "The high-fidelity environment")
            shared = (self.observations, self.actions, self.horizon, self.masks)
            self.high = System(env, "The high-fidelity environment", *shared)
        lows = [] if low is None else low if isinstance(low, list | tuple) else [low]
        self.simulators = self._simulators(lows, declared)
        self.target = Samples.empty(len(self.layout)) if target is None else self.encode(target, "The target")
        self.sources = {name: self._source(source, name, declared) for name, source in given.items()}
        declared.require_all_used()
        if self.workers > 1 and not any(isinstance(system, ParallelSimulator) for system in self.cheap_systems()):
            raise InputError(
                f"workers={workers} has nothing to run. Workers step simulators and sources that are ordinary "
                "Gymnasium environments: not the high-fidelity one, logs, a vector environment, or a BatchEnv, as the "
                "built-in tasks are."
            )

    def encode(self, transitions: Transitions, role: str = "The transitions") -> Samples:
        if isinstance(transitions, Transitions) and len(transitions) > MAX_ROWS:
            raise InputError(f"{role}: there are {len(transitions):,} rows; the limit is {MAX_ROWS:,}.")
        return encode_transitions(transitions, self.observations, self.actions, role, self.reward)

    def paid(self, steps: Samples) -> Samples:
        """Cheap steps with the known reward, if there is one."""
        return steps if self.reward is None else self.reward(steps)

    @property
    def masked(self) -> bool:
        return self.action_mask is not None or bool(self.masks)

    def allowed(self, states: np.ndarray, reported: np.ndarray | None = None) -> np.ndarray:
        """(N, A) which actions are legal in each state, by `action_mask` and by what the environments reported."""
        if reported is None:
            reported = self.masks(states) if self.masks else np.ones((len(states), len(self.actions)), bool)
        if self.action_mask is None or not len(states):
            return reported
        distinct, inverse = np.unique(states, axis=0, return_inverse=True)
        masks = np.array([self.action_mask(self.observations.decode(state)) for state in distinct], bool)
        if masks.shape[1:] != (len(self.actions),):
            raise InputError(f"action_mask must return {len(self.actions)} booleans, not shape {masks.shape[1:]}.")
        return masks[inverse] & reported

    def given_masks(self, masks: Any, count: int) -> np.ndarray:
        """(count, A) a user's masks for so many observations."""
        masks = np.array(masks, bool)
        if masks.size != count * len(self.actions):
            raise InputError(f"action_mask must hold {len(self.actions)} booleans for each observation.")
        return masks.reshape(count, -1)

    def low_states(self, states: np.ndarray) -> np.ndarray:
        """The simulator's states for high-fidelity ones."""
        if self.state_map is None:
            return states
        codec = self.simulators[0].observations
        distinct, inverse = np.unique(states, axis=0, return_inverse=True)
        try:
            return np.array([codec.encode_one(self.state_map(self.observations.decode(s))) for s in distinct])[inverse]
        except InputError as error:
            raise InputError(f"state_map did not return an observation of the simulator. {error}") from None

    def check_state_map(self, seed: int) -> None:
        """Try the state map on a real first observation. A reset is no step."""
        if self.state_map is not None and self.high is not None:
            self.low_states(self.high.reset(np.random.default_rng(seed))[None])

    def low_samples(self, samples: Samples) -> Samples:
        if self.state_map is None:
            return samples
        if not len(samples):
            return Samples.empty(len(self.simulators[0].observations.layout))
        return replace(
            samples, states=self.low_states(samples.states), next_states=self.low_states(samples.next_states)
        )

    def without_cheap_data(self) -> Task:
        bare = copy(self)
        bare.sources, bare.simulators, bare.state_map = {}, [], None
        return bare

    def close(self) -> None:
        """Close the task's environments, and end their worker processes."""
        for system in filter(None, [*self.cheap_systems(), self.high]):
            system.close()

    def scores(self, episodes: Samples) -> np.ndarray:
        """The score of each episode."""
        number, rewards = episodes.episode, episodes.rewards
        lengths = np.bincount(number)
        if self.score == "discounted":
            times = np.arange(len(number)) - np.repeat(lengths.cumsum() - lengths, lengths)
            rewards = rewards * (self.gamma ** np.arange(lengths.max(initial=0)))[times]
        return np.bincount(number, rewards) / (lengths if self.score == "mean" else 1)

    def cheap_systems(self) -> list[Simulator]:
        return [*self.simulators, *(source[1] for source in self.sources.values() if isinstance(source, tuple))]

    def _simulators(self, given: Sequence[Any], declared: Declared) -> list[Simulator]:
        if self.state_map is not None and not given:
            raise InputError("state_map is given, but there is no simulator (low=).")
        simulators, codec, masks = [], self.observations, self.masks
        for number, low in enumerate(given, 1):
            role = "The simulator" if len(given) == 1 else f"Simulator {number}"
            if parameters := declared.of(f"simulator_{number}", low):
                low = parameters.maker(parameters.nominal)
            env = make_env(low, "low")
            if self.state_map is not None and number == 1:
                facts = env.metadata
                codec = ObservationCodec(env.observation_space, facts.get("observation_names"), facts.get("periodic"))
                masks = self._masks(codec)
            advice = " Give a state_map." if self.state_map is None else ""
            simulators.append(self._cheap(low, env, role, codec, masks, parameters, advice))
        return simulators

    def _source(
        self, source: Transitions | Rollout, name: str, declared: Declared
    ) -> Samples | tuple[Rollout, Simulator]:
        role = f"The source '{name}'"
        if isinstance(source, Rollout):
            if source.steps > MAX_ROWS:
                raise InputError(f"{role}: {source.steps:,} steps are asked for; the limit is {MAX_ROWS:,}.")
            parameters = declared.of(name, source.env) if source.whole else None
            given = parameters.maker(parameters.nominal) if parameters else source.env
            env = make_env(given, "the source")
            return source, self._cheap(given, env, role, self.observations, self.masks, parameters)
        if not len(source):
            raise InputError(f"{role} has no rows.")
        return self.encode(source, role)

    def _masks(self, codec: ObservationCodec) -> ReportedMasks | None:
        return None if self.actions.continuous else ReportedMasks(codec.layout, len(self.actions))

    def _cheap(
        self,
        given: EnvLike,
        env: gym.Env,
        role: str,
        codec: ObservationCodec,
        masks: ReportedMasks | None,
        parameters: Parameters | None,
        advice: str = "",
    ) -> Simulator:
        """`env` was made from `given`."""
        if self.high is not None and env.unwrapped is self.high.env.unwrapped:
            raise InputError(f"{role} is the high-fidelity environment itself, whose steps would go uncounted.")
        require_same_observations(ObservationCodec(env.observation_space), codec, role, advice)
        require_same_actions(env.action_space, self.actions, role)
        vector = isinstance(env, FirstCopy)
        factory = None if vector or isinstance(given, gym.Env) else partial(make_env, given, role)
        local = Simulator(env, role, codec, self.actions, self.horizon, masks, factory=factory, parameters=parameters)
        return local if self.workers == 1 or local.batch or vector else ParallelSimulator(local, given, self.workers)


def _action_codec(space: gym.Space, levels: Levels | None) -> ActionCodec:
    """A Box of few whole numbers is listed, as a discrete space is."""
    if levels is not None or not isinstance(space, gym.spaces.Box):
        return ListedActions(space, levels)
    few = np.issubdtype(space.dtype, np.integer) and np.prod(space.high - 1.0 * space.low + 1) <= MAX_ACTIONS
    return ListedActions(space) if few else ContinuousActions(space)

"""The built-in environments, paired with their simulators and sources."""

from typing import Any

from mftorch.envs import acrobot, dam, puddle
from mftorch.envs.cartpole import CartPole
from mftorch.tasks.sources import Rollout
from mftorch.tasks.task import Task


def _task(changes: dict[str, Any], **parts: Any) -> Task:
    """None in `changes` keeps the built-in part, as a config's null does."""
    given = {name: value for name, value in changes.items() if value is not None}
    usual: dict[str, Any] = {"score": "discounted", "eval_episodes": 100}
    return Task(**usual | parts | given)


def _puddles(slowing: bool, changes: dict[str, Any]) -> Task:
    worlds = [puddle.PuddleWorld(**facts, slowing=slowing) for facts in puddle.SOURCES]
    sources = [Rollout(world, episodes=20, policy="learned", seed=n) for n, world in enumerate(worlds)]
    return _task(changes, high=puddle.PuddleWorld(slowing=slowing), low=worlds[0], sources=sources, gamma=0.99)


def puddle_task(**changes: Any) -> Task:
    """Puddles slow the walker. The three sources have other puddles or another goal; the first is the simulator."""
    return _puddles(True, changes)


def puddle_shared_task(**changes: Any) -> Task:
    """As `puddle_task`, but puddles do not slow the walker, so all tasks share their dynamics."""
    return _puddles(False, changes)


def puddle_drift_task(**changes: Any) -> Task:
    """The same puddles in both fidelities. Each step drifts +0.45 in x, and -0.3 in the simulator."""
    return _task(changes, high=puddle.PuddleWorld(drift=0.45), low=puddle.PuddleWorld(drift=-0.3), gamma=0.99)


def acrobot_task(**changes: Any) -> Task:
    """One source swings up a lighter acrobot, and is the simulator. The other is paid to rotate."""
    lighter, rotating = (acrobot.Acrobot(**facts) for facts in acrobot.SOURCES)
    sources = [Rollout(lighter, episodes=100, policy="learned"), Rollout(rotating, episodes=50, policy="learned")]
    return _task(changes, high=acrobot.Acrobot(), low=lighter, sources=sources, gamma=0.95, eval_episodes=9)


def dam_task(**changes: Any) -> Task:
    """Six sources with other inflows and other costs, each sampled at scattered states. The first is the simulator."""
    scattered = enumerate(dam.ScatteredDam(**facts) for facts in dam.SOURCES)
    sources = [Rollout(env, steps=10_800, policy="random", seed=n) for n, env in scattered]
    return _task(changes, high=dam.Dam(), low=dam.Dam(**dam.SOURCES[0]), sources=sources, gamma=0.999)


def cartpole_task(**changes: Any) -> Task:
    """Gymnasium's CartPole. The simulator has a shorter pole, a stronger motor and a side wind."""
    low = CartPole(half_length=0.25, force=15.0, wind=5.0)
    return _task(changes, high=CartPole(), low=low, gamma=0.99, score="total", eval_episodes=20)

"""Stable-Baselines3's DQN on the Gymnasium suite: from scratch, and pre-trained in the simulator and fine-tuned.

    python -m venv PEERS && PEERS/bin/pip install ".[box2d]" stable-baselines3==2.9.2
    PEERS/bin/python -m scripts.learning.peers_dqn outputs/peers [TASK ...] --settled

The folder keeps the pre-trained networks. Results are added to scripts/learning/peers.csv, and only missing runs are
made.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN

from mftorch.envs.suite import NAMES, suite_env
from scripts.learning.peers_results import RESULTS, Result, add, read
from scripts.learning.rule import FIRST_SEED, TABLES, TORQUES, Actor, bar, score

# RL Baselines3 Zoo 2.9.2, hyperparams/dqn.yml
_OPTIONS = ("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma", "target_update_interval")
_OPTIONS += ("train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps")  # type: ignore[assignment]
_CARTPOLE = dict(zip(_OPTIONS, (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04), strict=True))
_MOUNTAIN_CAR = dict(zip(_OPTIONS, (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07), strict=True))
_ACROBOT = dict(zip(_OPTIONS, (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1), strict=True))

# The options, the total steps that their schedules refer to, and the width of the two layers. The Zoo has nothing for
# the last three, and DQN's own defaults expect a million steps, so they take CartPole's options and the default width.
SETTINGS: dict[str, tuple[dict[str, Any], int, int]] = {
    "cartpole": (_CARTPOLE, 50_000, 256),
    "acrobot": (_ACROBOT, 100_000, 256),
    "mountain_car": (_MOUNTAIN_CAR, 120_000, 256),
    "lunar_lander": (_ACROBOT, 100_000, 256),
    "pendulum": (_CARTPOLE, 50_000, 64),
    "frozen_lake": (_CARTPOLE, 50_000, 64),
    "taxi": (_CARTPOLE, 200_000, 64),
}
SCRATCH_CAPS = dict.fromkeys(NAMES, 20_000) | dict.fromkeys(("cartpole", "pendulum", "frozen_lake"), 30_000)
SCRATCH_CAPS["lunar_lander"] = 10_000
FINE_TUNING_CAPS = dict.fromkeys(NAMES, 5000) | dict.fromkeys(("taxi", "lunar_lander"), 8000)
FINE_TUNING_STARTS = 64
FIRST_TEST, TEST_GROWTH = 50, 1.25  # mftorch is tested less often: after rounds that grow by half
PRETRAINING_TESTS, PATIENCE = 20, 2


class Pretrained(DQN):
    def _sample_action(self, learning_starts: int, *arguments: Any, **options: Any) -> Any:
        """Follow the network from the first step, where DQN would act at random until learning starts."""
        return super()._sample_action(0, *arguments, **options)


def make(name: str, gap: str, seed: int, kind: type[DQN] = DQN, **changes: Any) -> DQN:
    env, (options, _, width) = suite_env(name, gap), SETTINGS[name]
    if name == "pendulum":
        env = gym.wrappers.TransformAction(env, TORQUES.__getitem__, gym.spaces.Discrete(len(TORQUES)))
    network = {"net_arch": [width, width], "optimizer_kwargs": {"fused": True}}
    return kind("MlpPolicy", env, policy_kwargs=network, seed=seed, device="cpu", **options | changes)


def greedy(name: str, model: DQN) -> Actor:
    def act(observations: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            actions = model.q_net(torch.as_tensor(observations)).argmax(1).numpy()
        return TORQUES[actions] if name == "pendulum" else actions

    return act


def train_until(name: str, model: DQN, done: Callable[[int], bool]) -> None:
    """The schedules keep the published total, wherever the run stops."""
    model.learn(SETTINGS[name][1], callback=lambda *_: not done(model.num_timesteps))


def first_passage(name: str, model: DQN, seed: int, cap: int) -> tuple[int, bool, float]:
    """The steps spent, whether they reached the bar, and the return before any was spent."""
    act, due = greedy(name, model), FIRST_TEST
    start = score(name, act, seed)
    passed = start >= bar(name)

    def done(steps: int) -> bool:
        nonlocal due, passed
        if steps < due:
            return False
        due, passed = min(round(due * TEST_GROWTH), cap), score(name, act, seed, floor=bar(name)) >= bar(name)
        return passed or steps >= cap

    if not passed:
        train_until(name, model, done)
    return model.num_timesteps, bool(passed), start


def pretrain(name: str, gap: str, path: Path) -> tuple[int, bool, float]:
    """Keep the network that does best in the simulator. Stop once it is past the bar there and no longer improves.

    The tables have no published total, so one that is still short of the bar gets as many steps again.
    """
    model, every = make(name, gap, 0), SETTINGS[name][1] // PRETRAINING_TESTS
    scores: list[float] = []
    states = []

    def done(steps: int) -> bool:
        if steps % every:
            return False
        scores.append(score(name, greedy(name, model), 0, gap))
        states.append(deepcopy(model.q_net.state_dict()))
        return max(scores) >= bar(name) and len(scores) - 1 - int(np.argmax(scores)) >= PATIENCE

    train_until(name, model, done)
    if name in TABLES and max(scores) < bar(name):
        model.learn(SETTINGS[name][1], callback=lambda *_: not done(model.num_timesteps), reset_num_timesteps=False)
    torch.save(states[np.argmax(scores)], path)
    return model.num_timesteps, bool(max(scores) >= bar(name)), max(scores)


def fine_tune(name: str, seed: int, path: Path, **changes: Any) -> tuple[int, bool, float]:
    """Learning starts early, and exploration stays at the low rate at which the published schedule ends."""
    epsilon = SETTINGS[name][0]["exploration_final_eps"]
    early = {"learning_starts": FINE_TUNING_STARTS, "exploration_initial_eps": epsilon}
    model = make(name, "perfect", seed, Pretrained, **early | changes)
    for network in (model.q_net, model.q_net_target):
        network.load_state_dict(torch.load(path))
    return first_passage(name, model, seed, FINE_TUNING_CAPS[name])


def record(results: Path, key: tuple[str, str, str, int], run: Callable[..., Any], *arguments: Any) -> None:
    began = time.process_time()
    steps, passed, value = run(*arguments)
    add(Result(*key, steps, passed, value, time.process_time() - began), results)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("networks", type=Path)
    parser.add_argument("tasks", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--settled", action="store_true", help="skip a case once over half of its seeds hit the cap")
    options = parser.parse_args()
    options.networks.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for name in options.tasks:
            for peer, gap in (("scratch", ""), ("fine_tuned", "mild"), ("fine_tuned", "large")):
                held = {row.seed: row.passed for row in read(options.results) if row[:3] == (peer, name, gap)}
                if seed in held or (options.settled and list(held.values()).count(False) > options.seeds / 2):
                    continue
                key, path = (peer, name, gap, seed), options.networks / f"{name}_{gap}.pt"
                if peer == "scratch":
                    model = make(name, "perfect", seed)
                    record(options.results, key, first_passage, name, model, seed, SCRATCH_CAPS[name])
                    continue
                if not path.exists():
                    record(options.results, ("pretrained", name, gap, 0), pretrain, name, gap, path)
                record(options.results, key, fine_tune, name, seed, path)


if __name__ == "__main__":
    main()

"""d3rlpy's NFQ and DiscreteCQL on the papers' tasks, with the generated sources and uniform real episodes pooled.

    python -m venv PEERS && PEERS/bin/pip install . && PEERS/bin/pip install d3rlpy==2.8.1
    PEERS/bin/python -m scripts.learning.peers_offline outputs/peers

d3rlpy needs an older Gymnasium, and so an environment of its own. The folder keeps the sources' samples. Results are
added to scripts/learning/peers.csv, and only missing runs are made.
"""

import time
from argparse import ArgumentParser
from pathlib import Path

import d3rlpy
import numpy as np
import torch

from mftorch import IWFQI, envs
from mftorch.data.cache import Cache
from mftorch.data.samples import Samples
from mftorch.models.scaling import Scaling
from mftorch.tasks.task import Task
from mftorch.transfer.source_samples import source_samples
from scripts.learning.peers_results import RESULTS, Result, add, read
from scripts.learning.plan import OFFLINE
from scripts.learning.rule import FIRST_SEED

# d3rlpy's own rate and target interval are meant for millions of updates, and would learn nothing in these.
UPDATES, BATCH, LEARNING_RATE, TARGET_INTERVAL = 5000, 128, 1e-3, 50


def trained_score(peer: str, task: Task, samples: Samples, rng: np.random.Generator) -> float:
    """States are scaled as mftorch scales them, and rewards by their root mean square."""
    options = {"learning_rate": LEARNING_RATE, "batch_size": BATCH, "gamma": task.gamma}
    if peer == "nfq":
        model = d3rlpy.algos.NFQConfig(**options).create("cpu:0")
    else:
        model = d3rlpy.algos.DiscreteCQLConfig(**options, target_update_interval=TARGET_INTERVAL).create("cpu:0")
    scaling, actions = Scaling.of(task.layout, samples.states), samples.actions[:, None]
    rewards = samples.rewards[:, None] / np.sqrt(np.mean(samples.rewards**2))
    columns = {
        "observations": scaling(samples.states),
        "actions": actions,
        "rewards": rewards,
        "next_observations": scaling(samples.next_states),
        "next_actions": np.zeros_like(actions),  # neither method reads them
        "terminals": samples.terminated[:, None],
        "intervals": np.ones_like(rewards),
    }
    model.create_impl(columns["observations"].shape[1:], len(task.actions))
    for rows in rng.integers(len(samples), size=(UPDATES, BATCH)):
        batch = {name: column[rows].astype(np.float32) for name, column in columns.items()}
        model.update(d3rlpy.dataset.TransitionMiniBatch(**batch, transitions=[]))

    def greedy(states: np.ndarray) -> np.ndarray:
        return np.eye(len(task.actions))[model.predict(scaling(states).astype(np.float32))]

    assert task.high is not None
    return float(task.scores(task.high.episodes(greedy, task.eval_episodes, rng, test=True)).mean())


def run(peer: str, name: str, seed: int, folder: Path) -> Result:
    task, rng = getattr(envs, f"{name}_task")(), np.random.default_rng(seed)
    owner, count = IWFQI(task), len(task.actions)
    owner.cache = Cache(folder, name)
    sources = source_samples(owner, owner.domain)[0]
    began = time.process_time()
    target = task.high.episodes(lambda states: np.full((len(states), count), 1 / count), OFFLINE[name], rng)
    d3rlpy.seed(seed)
    value = trained_score(peer, task, Samples.join([target, *sources.values()]), rng)
    return Result(peer, name, "", seed, len(target), False, value, time.process_time() - began)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    options.samples.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    held = {row[:4] for row in read(options.results)}
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for name in OFFLINE:
            for peer in ("nfq", "cql"):
                if (peer, name, "", seed) not in held:
                    add(run(peer, name, seed, options.samples), options.results)


if __name__ == "__main__":
    main()

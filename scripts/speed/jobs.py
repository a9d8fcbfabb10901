"""mftorch's side of the speed benchmark. scripts/speed/benchmark.py runs each function in a process of its own."""

import statistics
import time
import warnings
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

import mftorch
from scripts.speed.process import rate, serve, timed

type Figures = dict[str, Any]


def first_round(overrides: list[str]) -> Figures:
    """From making the task to the first policy. Loading the libraries is not counted."""
    from mftorch.cli.build import build_learner
    from mftorch.cli.config import compose

    for library in ("pandas", "pyarrow.csv", "scipy.spatial", "sklearn.ensemble", "sklearn.gaussian_process"):
        import_module(library)
    config, started = compose(overrides), time.process_time()
    learner = build_learner(config, ".").learn(config.budget.episodes)
    seconds, rows = time.process_time() - started, learner.metrics["budget/source_samples"]
    return {"seconds": seconds, "rows": rows, "return": learner.evaluate(100).mean()}


def gradient_steps(width: int, batch: int, steps: int) -> Figures:
    """From two fits that differ only in their gradient steps, which two more fits count."""
    from unittest.mock import patch

    from mftorch.models.adam import Adam

    task = mftorch.Task(target=_scattered(4, 2, 5000, 0.0), gamma=0.9)

    def fit(count: int) -> float:
        q = mftorch.Network(width=width, batch_size=batch, steps=count)
        return timed(mftorch.FQI(task, q=q, fill=0, iterations=12).fit)

    def taken(count: int) -> int:
        with patch.object(Adam, "step") as step:
            fit(count)
        return step.call_count

    few, many = (min(fit(count) for _ in range(2)) for count in (steps // 10, steps))
    return {"rate": (taken(steps) - taken(steps // 10)) / (many - few)}


def write_gp_problem(rows: int) -> None:
    """Scattered steps of one of the dam's sources, 2,000 more to hold out, and a year's worth of the dam's own."""
    from mftorch.envs.dam import SOURCES, ScatteredDam

    rng, arrays = np.random.default_rng(0), {}
    source, target = ScatteredDam(**SOURCES[0]), ScatteredDam()
    for name, env, count in (("source", source, rows), ("test", source, 2000), ("target", target, 360)):
        states, actions = env.starts(count, rng), rng.choice(env.metadata["action_levels"], count).astype(float)
        following, rewards, _ = env.transition(states, actions, rng)
        arrays[f"{name}_x"], arrays[f"{name}_y"] = np.c_[states, actions], np.c_[rewards, (following - states)[:, 0]]
    scales = {side: (arrays[f"source_{side}"].mean(0), arrays[f"source_{side}"].std(0)) for side in "xy"}
    np.savez("gp.npz", **{key: (part - scales[key[-1]][0]) / scales[key[-1]][1] for key, part in arrays.items()})


def gp_weights() -> Figures:
    from mftorch.estimators.weights import Belief, log_normal, log_weight
    from mftorch.models.gps.regression import GaussianProcess

    def belief(gp: GaussianProcess, inputs: np.ndarray) -> Belief:
        return Belief(*gp.predict(inputs), np.maximum(gp.noise, gp.error))  # IW-FQI's floor under the noise

    data, rng, started = dict(np.load("gp.npz")), np.random.default_rng(0), time.process_time()
    target, source = (GaussianProcess(data[f"{name}_x"], data[f"{name}_y"], rng) for name in ("target", "source"))
    log_weight(data["source_y"], *(belief(gp, data["source_x"]) for gp in (target, source)))
    seconds, test = time.process_time() - started, belief(source, data["test_x"])
    return {"seconds": seconds, "likelihood": log_normal(data["test_y"], test.mean, test.variance + test.noise).mean()}


def rollouts(names: list[str], episodes: int, seconds: float) -> Figures:
    """Greedy steps a CPU second. A name is a built-in task's, or a Gymnasium id."""

    def steps(learner: mftorch.Learner) -> int:
        before = learner.ledger.eval_steps
        learner.evaluate(episodes if learner.expensive("evaluate").batch else 5)
        return learner.ledger.eval_steps - before

    return {name: rate(partial(steps, _trained(name)), seconds) for name in names}


def predictions(task: str, solver: str, seconds: float) -> Figures:
    if solver == "fitted":
        learner = _trained(task)
    else:
        learner = mftorch.MFMC(mftorch.Task(task, task), solver=solver, low_steps=3000).fit()
    observation = gym.make(task).reset(seed=0)[0]
    return {"rate": rate(lambda: len([learner.predict(observation) for _ in range(100)]), seconds)}


def many_rows(rows: int) -> Figures:
    """IW-FQI on one source with 20 state columns, from the arrays to the policy."""
    kind, target, source = mftorch.IWFQI, _scattered(20, 4, 1000, 0.0), _scattered(20, 4, rows, 0.1)
    return {"seconds": timed(lambda: kind(mftorch.Task(target=target, sources=[source], gamma=0.9)).fit())}


class Sleeping(gym.Wrapper):
    def __init__(self, seconds: float):
        super().__init__(gym.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


def slow_simulator(counts: list[int], steps: int, sleep: float) -> Figures:
    """Wall seconds for MFMC to cover a simulator that sleeps, with the workers' start."""
    figures = {}
    for count in counts:
        task = mftorch.Task("CartPole-v1", partial(Sleeping, sleep), workers=count)
        learner = mftorch.MFMC(task, low_steps=steps)
        figures[str(count)] = timed(learner.prepare, time.perf_counter), learner.ledger.low_steps
        task.close()
    return figures


def write_logs(rows: int) -> None:
    """Tables of the puddle world's steps: a source of `rows`, and a tenth as many of the target's, twice."""
    import pandas as pd

    rng = np.random.default_rng(0)
    for name, drift, count in (("source", -0.3, rows), ("target", 0.3, rows // 10), ("held_out", 0.3, rows // 10)):
        states, actions = rng.uniform(0, 10, (count, 2)), rng.integers(4, size=count)
        following, rewards, ended = mftorch.envs.PuddleWorld(drift=drift).transition(states, actions, rng)
        columns = ["x", "y", "next_x", "next_y", "action", "reward", "terminated"]
        pd.DataFrame(np.c_[states, following, actions, rewards, ended], columns=columns).to_csv(
            f"{name}.csv", index=False
        )
    _series(rows).to_csv("series.csv", index=False)


def write_imports(rows: int) -> None:
    import pandas as pd

    logs = _series(rows)
    logs.to_csv("series.csv", index=False)
    logs.to_parquet("series.parquet")
    shuffled = logs.sample(frac=1, random_state=0)
    shuffled.to_csv("european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    alone = logs.assign(site="one", time=pd.date_range("2000-01-13", periods=rows, freq="min"))
    alone.to_csv("one_site.csv", index=False, date_format="%m/%d/%Y %H:%M")
    steps = logs.drop(columns=["site", "time"]).assign(next_level=logs["level"], next_inflow=logs["inflow"])
    steps.assign(terminated=0).to_csv("transitions.csv", index=False)


def read(path: str) -> Figures:
    if path == "transitions.csv":
        return {"rows": len(mftorch.read_transitions(path))}
    columns: Any = {name: name for name in ("site", "time", "action", "reward")}
    logs = mftorch.read_logs(path, **columns, state=["level", "inflow"], season="year", action_levels=8)
    return {"rows": sum(map(len, logs.values()))}


def tabular(episodes: int, seeds: int) -> Figures:
    """MFMCRL on the 200x8 synthetic MDP at -3 dB, m = 10, with the making of the MDP and every test point."""

    def run(seed: int, count: int) -> tuple[float, int]:
        started = time.process_time()
        learner = mftorch.MFMCRL(mftorch.envs.synthetic_task(seed=seed), seed=seed, rollout_policy="fixed")
        learner.learn(count, callback=lambda trained: trained.evaluate(200))
        return time.process_time() - started, learner.ledger.low_steps

    run(0, 50)  # compiles the loop, or loads it
    seconds, steps = zip(*(run(seed, episodes) for seed in range(seeds)), strict=True)
    return {"seconds": statistics.median(seconds), "rate": sum(steps) / sum(seconds)}


def on_device(device: str, rows: int) -> Figures:
    """Wall seconds of each piece of work."""
    from mftorch.models.gps.regression import GaussianProcess

    envs, rng = mftorch.envs, np.random.default_rng(0)
    mftorch.IWFQI(envs.puddle_drift_task(), device=device).learn(episodes=1)  # loads the libraries
    target, source = _scattered(20, 4, 1000, 0.0), _scattered(20, 4, rows, 0.1)
    inputs, outputs = source.observations[:65_000, :4], source.next_observations[:65_000, :2]
    dam = mftorch.IWFQI(envs.dam_task(), device=device)
    work = {
        "IW-FQI's first round on the dam": lambda: dam.learn(episodes=1),
        "MFMC's first episode in the puddle world": lambda: mftorch.MFMC(envs.puddle_task(), device=device).learn(1),
        f"A GP's fit and predictions, {len(inputs):,} rows": lambda: GaussianProcess(
            inputs, outputs, rng, device=device
        ).predict(inputs),
        "Rolling out 5,000 years of the dam": lambda: dam.evaluate(5000),
        f"IW-FQI on {rows:,} rows of 20 columns": mftorch.IWFQI(
            mftorch.Task(target=target, sources=[source], gamma=0.9), device=device
        ).fit,
    }
    return {name: timed(job, time.perf_counter) for name, job in work.items()}


def host_transfers() -> Figures:
    """How often the inner loops wait for the host on CUDA, and again when they are twice as long."""
    from unittest.mock import patch

    import torch

    from mftorch.solvers.iteration import Iteration

    def waits(work: Any) -> int:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            work()
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    def count(kind: type[mftorch.Learner], length: int) -> int:
        """The most in any one run of Bellman iterations, with the gradient steps among them."""
        learner = kind(
            mftorch.envs.puddle_drift_task(), mftorch.Network(steps=length), device="cuda", iterations=length
        )
        learner.learn(episodes=1)
        inner, counts = Iteration.run, []

        def run(*arguments: Any, **named: Any) -> Any:
            results = []
            counts.append(waits(lambda: results.append(inner(*arguments, **named))))
            return results[0]

        with patch.object(Iteration, "run", run):
            learner.fit()
        return max(counts)

    def rolling(horizon: int) -> int:
        learner = mftorch.FQI(mftorch.envs.dam_task(horizon=horizon), device="cuda").learn(episodes=1)
        learner.evaluate(10)
        return waits(lambda: learner.evaluate(1000))

    fits = {kind.__name__: [count(kind, length) for length in (60, 120)] for kind in (mftorch.IWFQI, mftorch.MFMC)}
    return {f"a fit of {name}": pair for name, pair in fits.items()} | {"a rollout": [rolling(180), rolling(360)]}


def gpu() -> Figures:
    import torch

    return {"name": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def _trained(name: str) -> mftorch.Learner:
    """A policy with the default network, on enough samples for it to have its full size."""
    maker = getattr(mftorch.envs, f"{name}_task", None)
    task = maker() if maker else mftorch.Task(name)
    return mftorch.FQI(task, fill=0, iterations=12, round_episodes=10_000).learn(steps=3000)


def _scattered(columns: int, actions: int, rows: int, drift: float) -> mftorch.Transitions:
    """Steps of a noisy linear system that is paid for keeping its first two columns small."""
    rng = np.random.default_rng(rows)
    states, taken = rng.normal(size=(rows, columns)), rng.integers(actions, size=rows)
    following = 0.9 * states + rng.normal(drift, 0.1, states.shape)
    following[range(rows), taken // 2] += 0.4 * (taken % 2) - 0.2
    return mftorch.Transitions(states, taken, -(states[:, :2] ** 2).sum(1), following, np.zeros(rows, bool))


def _series(rows: int) -> Any:
    """Hourly records of ten sites."""
    import pandas as pd

    rng = np.random.default_rng(0)
    logs = pd.DataFrame({name: rng.uniform(0, 900, rows).round(3) for name in ("level", "inflow", "action", "reward")})
    logs["site"] = np.tile([f"lake_{number}" for number in range(10)], rows // 10)
    logs["time"] = pd.date_range("2000-01-13", periods=rows // 10, freq="h").repeat(10)
    return logs


if __name__ == "__main__":
    serve(globals())

"""The tables of docs/speed.md: time and memory of every feature, beside the peers. Run it on an idle machine.

    python -m scripts.speed.benchmark [SECTION ...] --data DATA --sb3 PEERS/bin/python --d3rlpy D3RLPY/bin/python

Each job has a process of its own and one thread. PEERS holds mftorch and stable-baselines3==2.9.2, and D3RLPY holds
d3rlpy==2.8.1, which needs another Gymnasium. A peer that is not given is left out.
"""

import json
import os
import sys
import tempfile
import traceback
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scripts.speed.features import FEATURES, LOG_ROWS
from scripts.speed.process import Measured, measure

type Table = Iterator[list[str]]  # its header, and then its rows

SEED = 1000
WIDTH, BATCH = 64, 256
SECTIONS: dict[str, Callable[[Bench], Table]] = {}


class Bench:
    def __init__(self, options: Namespace, folder: Path):
        self.options, self.folder = options, folder

    def size(self, full: Any, small: Any) -> Any:
        return small if self.options.small else full

    def job(self, name: str, /, **arguments: Any) -> Measured:
        return measure([sys.executable, "-m", "scripts.speed.jobs", name, json.dumps(arguments)], self.folder)

    def peer(self, python: str | None, name: str, /, **arguments: Any) -> Measured | None:
        line = [python, "-m", "scripts.speed.peers", name, json.dumps(arguments)]
        return measure(line, self.folder) if python else None

    def command(self, *arguments: object, fails: bool = False) -> Measured:
        return measure([sys.executable, "-m", "mftorch", *arguments], self.folder, fails)


def section(table: Callable[[Bench], Table]) -> Callable[[Bench], Table]:
    SECTIONS[table.__name__] = table
    return table


def shown(value: float | None) -> str:
    return "not run" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def beside(ours: float, peer: Measured | None, name: str = "rate") -> list[str]:
    """Our rate, the peer's, and how many times faster ours is."""
    return [shown(ours), shown(peer and peer[name]), shown(peer and ours / peer[name])]


def cost(process: Measured) -> str:
    return f"{process.cpu:.1f} s, {process.gigabytes:.2f} GB"


@section
def rounds(bench: Bench) -> Table:
    """IW-FQI's first round, every GP included, beside the paper's preset. CPU seconds."""
    yield ["Task", "Source samples", "mftorch", "Preset", "Times faster", "Return", "Preset's return", "Whole command"]
    data = bench.options.data and bench.options.data.resolve() / "iwfqi-sources"
    for name, episodes in bench.size({"puddle": 10, "dam": 1}, {"puddle": 1}).items():
        shared = [f"budget.episodes={episodes}", f"learner.round_episodes={episodes}", f"seed={SEED}"]
        shared += bench.size([], ["learner.iterations=3"])
        ours = [f"env={name}", *shared, *([f"env.sources='{data}/{name}_?.csv'"] if data else [])]
        preset = [f"experiment=iwfqi_{name}", *shared, *([f"env.data='{data}'"] if data else [])]
        new, whole = bench.job("first_round", overrides=ours), bench.command(*ours)
        old = None if name in bench.options.no_preset else bench.job("first_round", overrides=preset)
        figures = [new["rows"], new["seconds"], old and old["seconds"], old and old["seconds"] / new["seconds"]]
        yield [name, *map(shown, [*figures, new["return"], old and old["return"]]), cost(whole)]


@section
def gradients(bench: Bench) -> Table:
    """Gradient steps a CPU second: two layers of 64 units, batches of 256. The peers compute their targets
    within each step, and mftorch between its passes."""
    yield ["Peer", "mftorch", "The peer", "Times faster"]
    network = {"width": WIDTH, "batch": BATCH}
    ours = bench.job("gradient_steps", **network, steps=bench.size(1000, 100))["rate"]
    peers = {"Stable-Baselines3 DQN": (bench.options.sb3, "dqn"), "d3rlpy NFQ": (bench.options.d3rlpy, "nfq")}
    for title, (python, name) in peers.items():
        yield [
            title,
            *beside(ours, bench.peer(python, f"{name}_gradient_steps", **network, seconds=bench.size(2, 0.2))),
        ]


@section
def gp(bench: Bench) -> Table:
    """Fitting a source's and the target's GPs, and weighing every source sample of the dam. scikit-learn gets the
    fewest rows that match mftorch's held-out log-likelihood, up to 4,000."""
    yield ["", "Rows fitted", "Held-out log-likelihood", "CPU s", "Times slower", "Peak GB"]
    bench.job("write_gp_problem", rows=(rows := bench.size(65_000, 2000)))
    ours = bench.job("gp_weights")
    theirs = bench.peer(sys.executable, "sklearn_weights", likelihood=ours["likelihood"], most=bench.size(4000, 250))
    assert theirs is not None
    for name, fitted, job in (("mftorch", rows, ours), ("scikit-learn", theirs["rows"], theirs)):
        figures = [fitted, job["likelihood"], job["seconds"], job["seconds"] / ours["seconds"], job.gigabytes]
        yield [name, *map(shown, figures)]


@section
def rollouts(bench: Bench) -> Table:
    """Steps a CPU second with the greedy policy in the loop. mftorch plays 1,000 episodes of a built-in task side by
    side. It plays Gymnasium's CartPole-v1 a step at a time, as Stable-Baselines3 does all."""
    yield ["Task", "mftorch", "Stable-Baselines3", "Times faster"]
    names = bench.size(["puddle", "acrobot", "dam", "cartpole", "CartPole-v1"], ["dam", "CartPole-v1"])
    ours = bench.job("rollouts", names=names, episodes=1000, seconds=bench.size(1, 0.1))
    theirs = bench.peer(bench.options.sb3, "dqn_rollouts", names=names, seconds=bench.size(1, 0.1))
    yield from ([name, *beside(ours[name], theirs, name)] for name in names)


@section
def predict(bench: Bench) -> Table:
    """Calls of `predict` a CPU second, each for one observation."""
    yield ["Task and solver", "mftorch", "Stable-Baselines3", "Times faster"]
    for task, solver in (("Pendulum-v1", "ppo"), ("CartPole-v1", "q_lambda"), ("CartPole-v1", "fitted")):
        case = {"task": task, "solver": solver, "seconds": bench.size(1, 0.1)}
        ours = bench.job("predictions", **case)["rate"]
        yield [f"{task}, {solver}", *beside(ours, bench.peer(bench.options.sb3, "predictions", **case))]


@section
def start(bench: Bench) -> Table:
    """Help, and mistakes in a config. The best of three."""
    yield ["Command", "CPU s", "Wall s"]
    for words in ("--help", "compare --help", "env=puddel", "learner.epsilno=0.2", "learner.epsilon=7"):
        tries = [bench.command(*words.split(), fails="help" not in words) for _ in range(bench.size(3, 1))]
        yield [f"`mftorch {words}`", f"{min(run.cpu for run in tries):.2f}", f"{min(run.wall for run in tries):.2f}"]


@section
def features(bench: Bench) -> Table:
    """Every feature at a usual size and at ten times that: CPU seconds and peak memory, start-up included."""
    yield ["Feature", "Usual size", "Command", "Python", "Command, ten times", "Python, ten times"]
    benches = {times: Bench(bench.options, bench.folder / str(times)) for times in bench.size((1, 10), (1,))}
    for times, own in benches.items():
        own.folder.mkdir()
        own.job("write_logs", rows=LOG_ROWS * times)
    for feature in FEATURES:
        cells = []
        for times, own in benches.items():
            command, program = (text and text.format(n=feature.usual * times) for text in feature[3:])
            python = [sys.executable, "-c", f"import mftorch as m; {program}"]
            cells += [cost(own.command(*command.split())) if command else ""]
            cells += [cost(measure(python, own.folder)) if program else ""]
        yield [feature.name, f"{feature.usual:,} {feature.unit}", *cells]


@section
def scale(bench: Bench) -> Table:
    """IW-FQI on one source with 20 state columns."""
    yield ["Source samples", "CPU s", "Times the first", "Peak GB"]
    runs = {rows: bench.job("many_rows", rows=rows) for rows in bench.size((100_000, 1_000_000), (2000,))}
    for rows, run in runs.items():
        yield list(map(shown, [rows, run["seconds"], run["seconds"] / runs[min(runs)]["seconds"], run.gigabytes]))


@section
def workers(bench: Bench) -> Table:
    """Covering a simulator that sleeps 10 ms a step, the start of the workers included."""
    yield ["Workers", "Steps", "Wall s", "Times faster"]
    counts = bench.size([1, 2, 4, 8], [1, 2])
    run = bench.job("slow_simulator", counts=counts, steps=bench.size(4000, 200), sleep=0.01)
    for count in counts:
        seconds, steps = run[str(count)]
        yield list(map(shown, [count, steps, seconds, run["1"][0] / seconds]))


@section
def imports(bench: Bench) -> Table:
    """Reading logs, start-up included."""
    yield ["File", "Transitions", "CPU s, peak memory"]
    bench.job("write_imports", rows=bench.size(1_000_000, 10_000))
    files = {
        "series.csv": "Time series, CSV",
        "series.parquet": "Time series, Parquet",
        "european.csv": "Shuffled, with semicolons, decimal commas and dotted dates",
        "one_site.csv": "One site, with distinct month-first times",
        "transitions.csv": "Transitions, CSV",
    }
    for path, title in files.items():
        yield [title, shown((run := bench.job("read", path=path))["rows"]), cost(run)]


@section
def tabular(bench: Bench) -> Table:
    """MFMCRL on the 200x8 synthetic MDP at -3 dB with m = 10, test points included."""
    yield ["Episodes", "CPU s a seed", "Simulator steps a CPU second", "Peak GB"]
    for episodes, seeds in bench.size({10_000: 10, 100_000: 1}, {500: 1}).items():
        run = bench.job("tabular", episodes=episodes, seeds=seeds)
        yield list(map(shown, [episodes, run["seconds"], run["rate"], run.gigabytes]))


@section
def sweep(bench: Bench) -> Table:
    """One sweep of IW-FQI over seeds, serially and with joblib."""
    yield ["Processes", "Runs", "Wall s", "Times faster", "Same results"]
    seeds, runs = bench.size(8, 2), []
    for count, launcher in ((1, ["hydra/launcher=basic"]), (2, ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"])):
        line = ["-m", "env=puddle_drift", "budget.episodes=1", f"seed=range({seeds})", f"hydra.sweep.dir={count}"]
        wall, paths = bench.command(*line, *launcher).wall, sorted(bench.folder.glob(f"{count}/*/summary.json"))
        runs.append((wall, [json.loads(path.read_text())["eval_return"] for path in paths]))
        yield [*map(shown, [count, len(paths), wall, runs[0][0] / wall]), "yes" if runs[0][1] == runs[-1][1] else "NO"]


@section
def cuda(bench: Bench) -> Table:
    """Wall seconds on one CPU thread and on the GPU. Then the waits for the host, which must not grow when the
    Bellman iterations, gradient steps or rollout steps are doubled."""
    if (name := bench.job("gpu")["name"]) is None:
        yield from (["GPU"], ["There is none here"])
        return
    yield ["Work", "CPU", name, "Times faster"]
    cpu, gpu = (bench.job("on_device", device=device, rows=bench.size(200_000, 5000)) for device in ("cpu", "cuda"))
    for work, seconds in cpu.figures.items():
        yield [work, *map(shown, [seconds, gpu[work], seconds / gpu[work]])]
    for kind, (usual, doubled) in bench.job("host_transfers").figures.items():
        yield [f"Waits for the host in {kind}", "", f"{usual:,}; doubled, {doubled:,}", ""]


def write(name: str, options: Namespace) -> None:
    before = os.times()
    print(f"## {name}\n\n{' '.join(str(SECTIONS[name].__doc__).split())}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, row in enumerate(SECTIONS[name](Bench(options, Path(folder)))):
            print(f"| {' | '.join(row)} |" + ("" if number else f"\n{'|---' * len(row)}|"), flush=True)
    print(f"\n<!-- {sum(os.times()[2:4]) - sum(before[2:4]):.0f} CPU seconds -->\n", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(SECTIONS)}")
    parser.add_argument("--data", type=Path, help="holds iwfqi-sources/; without it, rounds roll out their own sources")
    for peer in ("sb3", "d3rlpy"):
        parser.add_argument(f"--{peer}", type=os.path.abspath, metavar="PYTHON", help="one that has this peer")
    parser.add_argument("--no-preset", action="append", default=[], metavar="TASK", help="skip the paper's slow preset")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that the benchmark runs")
    options, failed = parser.parse_args(), []
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    for name in options.sections or SECTIONS:
        try:
            write(name, options)
        except RuntimeError:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""How few real steps close the gap between a wrong simulator and the real system, with the default settings.

    python -m scripts.gap.benchmark FOLDER [--pairs acrobot "hopper, declared"] [--seeds 5] [--first-seed 4000]
        [--table-only]

Each run is kept in FOLDER, and only missing ones are made. After a change to the learners, use a new FOLDER. A seed's
first solve of a simulator is kept there too, and serves every pair that has this simulator. "Best" is the best of three
solves of the real environment itself.

--baselines adds "ranges", a solve across the whole of the declared ranges with no real step; "rule", a PI controller
tuned on the simulator; and "sb3", Stable-Baselines3's PPO, trained in the simulator and then on five times the real
budget. That needs `pip install stable-baselines3==2.9.2`, and the tanks and the reactor need PC-Gym, as
scripts/solver/benchmark.py says.
"""

import time
import warnings
import zlib
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import mftorch
from mftorch.experiments.threads import limited_threads
from scripts.gap.baselines import WholeRanges, fine_tuned
from scripts.gap.pairs import PAIRS, Pair
from scripts.learning.summaries import number
from scripts.solver.rule import Records

_LEARNERS = {"mfmc": mftorch.MFMC, "iwfqi": mftorch.IWFQI}
_BEST_OF = 3
_MOST_OF_THE_WAY, _FALL = 0.9, 0.1  # of the range from a random policy to the best


def _solved(kind: str, task: mftorch.Task, seed: int, path: Path) -> mftorch.Learner:
    if not path.exists():
        learner = _LEARNERS[kind](task, seed=seed)
        learner.progress.shown = False
        learner.fit().save(path)
    learner = mftorch.load(path, task)
    learner.progress.shown = False
    return learner


def learn(pair: Pair, kind: str, seed: int, folder: Path) -> dict[str, Any]:
    """The real steps, the real return and the CPU seconds of each round, the first solve included."""
    learner = _solved(kind, pair.task(seed), seed, folder / f"{pair.simulator} {kind} {seed}.pt")
    rounds, began = [(0, pair.scored(learner.predict), 0.0)], time.process_time()

    def note(learner: mftorch.Learner) -> None:
        nonlocal began
        seconds = time.process_time() - began
        rounds.append((learner.ledger.high_steps, pair.scored(learner.predict), seconds))
        began = time.process_time()

    learner.learn(callback=note, **pair.budget)
    return {"rounds": rounds, "parameters": repr(learner.parameters)}


def baseline(pair: Pair, kind: str, seed: int, folder: Path) -> dict[str, Any]:
    if kind == "sb3":
        return {"rounds": fine_tuned(pair, seed, folder)}
    if kind == "rule":
        assert pair.rule is not None
        return {"rounds": [(0, pair.scored(pair.rule(pair.low)), 0.0)]}
    task = mftorch.Task(pair.real, partial(WholeRanges, pair.low, pair.cheap["parameters"]))
    solved = _solved("mfmc", task, seed, folder / f"{pair.simulator} ranges {seed}.pt")
    return {"rounds": [(0, pair.scored(solved.predict), 0.0)]}


def _baselines(pair: Pair) -> list[str]:
    given = {"ranges": pair.cheap.get("parameters"), "rule": pair.rule, "sb3": pair.zoo}
    return [kind for kind in given if given[kind]]


def bounds(pair: Pair, seed: int, folder: Path) -> dict[str, float]:
    """The returns of a random policy and of the best. A single solve can end in a poor optimum."""
    stem, space, found = zlib.crc32(repr([pair.real.args, pair.real.keywords]).encode()), pair.real().action_space, []
    for own in range(seed, seed + _BEST_OF):
        solved = _solved("mfmc", mftorch.Task(pair.real, pair.real), own, folder / f"real {stem} {own}.pt")
        found.append(pair.scored(solved.predict))
    space.seed(seed)
    return {"random": pair.scored(lambda seen: [space.sample() for _ in seen]), "best": max(found)}


def table(records: Records, names: list[str]) -> list[list[str]]:
    rows = [
        ["Pair", "Learner", "Seeds", "Best", "Simulator's policy", "Median", "Worst", "Steps to 90%", "Falls", "CPU s"]
    ]
    for name, kind in [(pair, kind) for pair in names for kind in (*PAIRS[pair].learners, *_baselines(PAIRS[pair]))]:
        if runs := [np.array(run["rounds"]) for run in records.of(pair=name, method=kind)]:
            limits = records.of(pair=name, method="bounds")[0]
            span = limits["best"] - limits["random"]
            good = [run[run[:, 1] >= limits["random"] + _MOST_OF_THE_WAY * span, 0].min(initial=np.inf) for run in runs]
            falls = np.concatenate([np.diff(run[:, 1]) < -_FALL * span for run in runs])
            firsts, lasts = np.array([run[[0, -1], 1] for run in runs]).T
            numbers = limits["best"], np.median(firsts), np.median(lasts), lasts.min(), np.median(good)
            seconds = np.median(np.concatenate([run[min(1, len(run) - 1) :, 2] for run in runs]))
            rows.append(
                [name + " (held out)" * PAIRS[name].held_out, kind, str(len(runs))]
                + [number(value) if np.isfinite(value) else "not reached" for value in numbers]
                + [f"{falls.sum()} of {len(falls)}", f"{seconds:.0f}"]
            )
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=4000, help="use lower ones for tuning")
    parser.add_argument("--baselines", action="store_true")
    parser.add_argument("--table-only", action="store_true", help="run nothing")
    options = parser.parse_args()
    records, seeds = (
        Records(options.folder / "runs.jsonl"),
        range(options.first_seed, options.first_seed + options.seeds),
    )
    warnings.simplefilter("ignore", mftorch.MftorchWarning)
    with limited_threads(1):
        for seed, name in [] if options.table_only else product(seeds, options.pairs):
            if not records.of(**(key := {"pair": name, "method": "bounds"})):
                records.add(key | bounds(PAIRS[name], seed, options.folder))
            for kind in (*PAIRS[name].learners, *_baselines(PAIRS[name]) * options.baselines):
                if not records.of(**(key := {"pair": name, "method": kind, "seed": seed})):
                    records.add(
                        key | (learn if kind in _LEARNERS else baseline)(PAIRS[name], kind, seed, options.folder)
                    )
    header, *rows = table(records, options.pairs)
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


if __name__ == "__main__":
    main()

"""The learning results of docs/benchmarks.md: `mftorch compare` with default settings, on seeds kept out of tuning.

    python scripts/learning.py DATA_FOLDER outputs/learning [CASE ...] [--baselines high_only,pooled] [--serial]

Running it again does only what is missing.
"""

import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

from mftorch.cli.config import quoted
from mftorch.estimators.bootstrap import bootstrap_mean
from mftorch.experiments.comparison import Comparison, shown
from mftorch.experiments.results import read_results

FIRST_SEED = 1000
# The IWFQI paper's first batch, on its authors' source samples
FIRST_BATCH = {"puddle": 10, "acrobot": 10, "dam": 1}


def first_batch(name: str, data: Path) -> list[str]:
    sources, episodes = quoted(data.resolve() / "iwfqi-sources" / f"{name}_*.csv"), FIRST_BATCH[name]
    return [
        f"env={name}",
        f"env.sources={sources}",
        f"budget.episodes={episodes}",
        f"learner.round_episodes={episodes}",
    ]


def cases(data: Path) -> dict[str, list[str]]:
    listed = {f"iwfqi_{name}": [*first_batch(name, data), "compare.seeds=10"] for name in FIRST_BATCH}
    for name in ("puddle", "puddle_drift", "cartpole"):
        listed[f"mfmc_{name}"] = [f"env={name}", "learner=mfmc", "budget.episodes=10", "compare.seeds=20"]
    return listed


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--baselines", default="high_only,cheap_only,pooled,fine_tuned")
    parser.add_argument("--serial", action="store_true")
    options = parser.parse_args()
    listed = cases(options.data)
    for name in options.cases or listed:
        folder = options.out / name
        common = [f"seed={FIRST_SEED}", f"compare.baselines=[{options.baselines}]", f"hydra.sweep.dir={quoted(folder)}"]
        line = [sys.executable, "-m", "mftorch", "compare", *listed[name], *common]
        subprocess.run(line + ["hydra/launcher=basic"] * options.serial, stdout=subprocess.DEVNULL, check=True)
        comparison = Comparison(read_results(folder))
        print(f"\n{name}\n{comparison}", flush=True)
        ratios = [run.summary["control_variate"].get("variance_ratio") for run in comparison.rows[0].finished]
        if None not in ratios:
            interval = bootstrap_mean(np.array(ratios))
            print(f"Variance of corrected over plain returns: {shown(interval)}, at most {max(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()

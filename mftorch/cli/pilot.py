"""`mftorch pilot [overrides]`: what a simulator is worth, from a few high-fidelity episodes."""

import shlex
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mftorch.cli.config import Line, launch


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "mftorch pilot",
        usage="%(prog)s [options] env=... [budget.episodes=10] [other overrides]",
        description="Check a simulator against the expensive system. `mftorch resume` then trains on the episodes.",
        allow_abbrev=False,
    )
    parser.add_argument("--plan", type=int, help="the budget to split, in high-fidelity episodes; 100 by default")
    parser.add_argument("--cost-ratio", type=float, help="a high-fidelity step's cost in simulator steps, if not time")
    line, options = Line.of_command(parser, arguments)
    chosen = line.sets("learner") or line.sets("experiment") or line.name != "config"
    launch(partial(_job, options), line if chosen else line.plus("learner=mfmc"))


def _job(options: Namespace, config: DictConfig) -> None:
    from mftorch.cli.build import build_learner
    from mftorch.cli.saved import save_config
    from mftorch.experiments.folder import locked, refuse_used
    from mftorch.experiments.pilot import PILOT_EPISODES, pilot
    from mftorch.experiments.threads import limited_threads

    runtime = HydraConfig.get().runtime
    folder, budget = Path(runtime.output_dir), config.budget
    budget.episodes = PILOT_EPISODES if budget.episodes is None else budget.episodes
    limits = {unit: limit for unit, limit in budget.items() if limit is not None}
    given = {name: value for name in ("plan", "cost_ratio") if (value := getattr(options, name)) is not None}
    with limited_threads(config.threads), locked(folder):
        refuse_used(folder)
        learner = build_learner(config, runtime.cwd)
        save_config(config, folder)
        most = " or ".join(f"{limit} {unit}" for unit, limit in limits.items())
        print(f"The pilot will spend at most {most} of the high-fidelity environment.", flush=True)
        with closing(learner.task):
            print(pilot(learner, folder, **limits, **given))
    print(f"To train on from these episodes: mftorch resume {shlex.quote(str(folder))} budget.episodes=TOTAL")

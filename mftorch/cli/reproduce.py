"""`mftorch reproduce NAME`: a paper's figure, beside the published values."""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mftorch.errors import InputError, suggestion
from mftorch.papers.figures import FIGURES, Curve
from mftorch.settings import checked

if TYPE_CHECKING:
    from mftorch.experiments.reproduce import Plan
    from mftorch.learners.base import Learner


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    if options.name is None:
        print(f"{'Name':<17}{'Runs':>5}{'CPU time':>10}  Figure")
        for name, figure in FIGURES.items():
            print(f"{name:<17}{figure.seeds * len(figure.curves):>5}{figure.cost:>10}  {figure.title}")
        return print("\nmftorch reproduce NAME runs one. --seeds and --rounds make it smaller; see --help.")
    if options.name not in FIGURES:
        raise InputError(f"There is no figure '{options.name}'. {suggestion(options.name, FIGURES)}")
    figure = FIGURES[options.name]
    names = options.curves.split(",") if options.curves else list(figure.curves)
    for name in set(names) - set(figure.curves):
        raise InputError(f"The figure {options.name} has no curve '{name}'. {suggestion(name, figure.curves)}")
    for name in ("seeds", "rounds", "jobs"):
        if getattr(options, name) is not None:
            checked(f"--{name}", getattr(options, name), int, 1)
    for override in options.overrides:
        if not override.lstrip("+").startswith(("env.", "learner.", "q.")):
            raise InputError(
                f"Only env.*, learner.* and q.* can be changed, not '{override}'. See --help for the rest."
            )
    folder = options.out or Path("outputs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{options.name}"
    plans = {name: _plan(figure.curves[name], options, folder.resolve()) for name in names}

    from mftorch.experiments.reports.reproduce_output import write_results
    from mftorch.experiments.reproduce import run_grid

    rounds = run_grid(plans, options.seeds or figure.seeds, folder, options.jobs or -1, not options.quiet)
    notes = [f"Changed from the paper's set-up: {' '.join(options.overrides)}"] if options.overrides else []
    if figure.data:
        notes.append(f"{figure.data}: {options.data or 'none given with --data'}.")
    print(write_results(figure, rounds, folder, notes))
    print(f"The figure is {folder / 'figure.png'}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser("mftorch reproduce", description="Run a paper's figure. With no name, list the figures.")
    parser.add_argument("name", nargs="?")
    parser.add_argument("overrides", nargs="*", metavar="name=value", help="changes to env.*, learner.* or q.*")
    parser.add_argument("--seeds", type=int, help="seeds 0 to N - 1 (default: as many as the paper)")
    parser.add_argument("--rounds", type=int, help="only the first N rounds; a tabular round has 50 episodes")
    parser.add_argument("--curves", help="only these curves, separated by commas")
    parser.add_argument("--data", type=Path, help="a folder with the NAS tables or the authors' source samples")
    parser.add_argument("--out", type=Path, help="the results' folder; runs that it already holds are not repeated")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: one a core)")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser


def _plan(curve: Curve, options: Namespace, folder: Path) -> "Plan":
    from omegaconf import OmegaConf

    from mftorch.cli.config import compose
    from mftorch.experiments.reproduce import Plan

    config = compose([*curve.overrides, *options.overrides])
    if options.data is not None and "data" in config.env:
        config.env.data = str(options.data.expanduser().resolve())
    total, config.budget.episodes = config.budget.episodes, None
    make = partial(_make, OmegaConf.to_yaml(config), str(Path.cwd()), folder / "sources")
    size = make(0).settings.round_episodes or total  # which also finds bad input before any run starts
    return Plan(make, min(total, options.rounds * size) if options.rounds else total)


def _make(text: str, home: str, shared: Path, seed: int) -> "Learner":
    from omegaconf import DictConfig, OmegaConf

    from mftorch.cli.build import build_learner
    from mftorch.data.cache import Cache

    config = OmegaConf.create(text)
    assert isinstance(config, DictConfig)
    config.seed = seed
    learner = build_learner(config, home)
    learner.cache = Cache(shared, OmegaConf.to_yaml(config.env, resolve=True))
    return learner

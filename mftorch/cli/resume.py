"""`mftorch resume FOLDER`."""

from argparse import ArgumentParser
from contextlib import closing
from pathlib import Path

from mftorch.cli.config import Line
from mftorch.errors import InputError

_UNITS = ("episodes", "steps", "seconds")


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "mftorch resume",
        description="Go on with an interrupted run, or extend one. A budget given here is the new total.",
        epilog="Example: mftorch resume outputs/my_run budget.episodes=20",
    )
    parser.add_argument("folder", type=Path)
    line, options = Line.of_command(parser, arguments)
    if not (folder := options.folder).is_dir():
        raise InputError(f"There is no run folder {folder}.")

    from mftorch.cli.job import result_text, start
    from mftorch.cli.saved import learner_of, save_config
    from mftorch.data.files import CHECKPOINT
    from mftorch.experiments.folder import FAILURE, locked
    from mftorch.experiments.run import carry_on
    from mftorch.experiments.threads import limited_threads

    with locked(folder):
        learner, config = learner_of(folder, line)
        limits = [config.budget[unit] if line.sets(f"budget.{unit}") else None for unit in _UNITS]
        if any(limit is not None for limit in limits):
            config.budget = dict(zip(_UNITS, limits, strict=True))
        with limited_threads(config.threads), closing(learner.task):
            if (folder / CHECKPOINT).exists():
                tests = config.eval.episodes if line.sets("eval.episodes") else None
                summary = carry_on(learner, folder, limits[0], limits[1], limits[2], tests, config.progress)
            else:
                summary = start(learner, config, folder)
        save_config(config, folder)
        (folder / FAILURE).unlink(missing_ok=True)
    print(result_text(summary, folder))

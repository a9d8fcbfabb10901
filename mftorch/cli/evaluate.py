"""`mftorch evaluate RUN`: a saved policy's value, in its environment or from held-out logs."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from mftorch.cli.config import Line
from mftorch.errors import InputError

if TYPE_CHECKING:
    from mftorch.experiments.evaluation.offline import OfflineEstimate
    from mftorch.experiments.evaluation.replay import Replay
    from mftorch.learners.base import Learner


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("mftorch evaluate", description="Score a saved policy, with a 95% interval.")
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    online = parser.add_argument_group("in the environment")
    online.add_argument("--episodes", type=int, help="high-fidelity episodes to spend")
    online.add_argument("--low-episodes", type=int, help="simulator episodes; 30 for each of those, or 0 for none")
    online.add_argument("--alone", action="store_true", help="do not give half of the episodes to the controller")
    online.add_argument("--seed", type=int, default=0)
    logs = parser.add_argument_group(
        "from logs; by default those of env=logs outside env.train, replayed through env.dynamics if that is given"
    )
    offline = logs.add_mutually_exclusive_group()
    offline.add_argument("--logs", type=Path, help="a file of held-out transitions")
    offline.add_argument("--period", nargs=2, metavar=("FIRST", "LAST"), help="a period of the target's time series")
    line, options = Line.of_command(parser, arguments)
    if (options.logs or options.period) and options.episodes is not None:
        parser.error("--episodes scores in the environment, and --logs and --period score offline; choose one")

    from mftorch.cli.policy import checkpoint_of, saved_learner
    from mftorch.experiments.evaluation.evaluations import charging, record
    from mftorch.experiments.evaluation.online import evaluate_online

    checkpoint = checkpoint_of(options.run)
    learner = saved_learner(options.run, line, with_task=not options.logs)
    if options.episodes is None and (options.logs or options.period or learner.task.high is None):
        print(offline_result := _offline(learner, options))
        return record(checkpoint, offline_result)
    episodes = learner.task.eval_episodes if options.episodes is None else options.episodes
    if options.episodes is None and not episodes:
        raise InputError("Evaluating spends high-fidelity episodes. Say how many with --episodes N.")
    with closing(learner.task), charging(checkpoint, learner):
        print(result := evaluate_online(learner, episodes, options.low_episodes, options.seed, not options.alone))
    record(checkpoint, result)


def _offline(learner: "Learner", options: Namespace) -> "OfflineEstimate | Replay":
    from mftorch.experiments.evaluation.offline import evaluate_offline
    from mftorch.experiments.evaluation.replay import evaluate_replay
    from mftorch.tasks.logs import LogsTask

    task = learner.task
    if options.logs:
        return evaluate_offline(learner, options.logs)
    if not isinstance(task, LogsTask) or not (options.period or len(task.held_out)):
        raise InputError("No logs were held out. Give a file of them with --logs, or train env=logs with env.train.")
    if not options.period:
        return evaluate_replay(learner) if task.equations else evaluate_offline(learner, task.held_out)
    try:
        period = options.period if task.logs.dated else [float(edge) for edge in options.period]
    except ValueError:
        raise InputError(f"The times in these logs are numbers, and --period is {options.period}.") from None
    return evaluate_replay(learner, period) if task.equations else evaluate_offline(learner, task.during(period))

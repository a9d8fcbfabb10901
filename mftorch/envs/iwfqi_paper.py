"""The tasks of Tirinzoni et al. (2018) as they were scored there, on the authors' source samples if those are given."""

from os import PathLike
from pathlib import Path
from typing import Any

from mftorch.envs import acrobot, dam, puddle
from mftorch.envs.tasks import acrobot_task, dam_task, puddle_shared_task, puddle_task
from mftorch.errors import InputError
from mftorch.settings import require_choice
from mftorch.tasks.task import Task

PROBLEMS = ("puddle", "puddle_shared", "acrobot", "acrobot_rotate", "dam")


def iwfqi_paper_task(problem: str = "puddle", data: str | PathLike[str] | None = None, **changes: Any) -> Task:
    """`data` is a folder with the authors' samples, named as `dam_1.csv` and `puddle_shared_1.csv` are.

    The simulators are the sources' true models, in the sources' order, which is what ideal weights need.
    """
    require_choice("problem", problem, PROBLEMS)
    family, shared = problem.removesuffix("_rotate"), problem == "puddle_shared"
    models: list[Any]
    if family.startswith("puddle"):
        make, tests = puddle_shared_task if shared else puddle_task, 5
        high, *models = (puddle.PuddleWorld(**own, slowing=not shared, free_goal=True) for own in ({}, *puddle.SOURCES))
        changes = {"high": high} | changes
    elif family == "acrobot":
        make, tests, models = acrobot_task, 9, [acrobot.Acrobot(**facts) for facts in acrobot.SOURCES]
    else:
        make, tests, models = dam_task, 10, [dam.Dam(**facts) for facts in dam.SOURCES]
    sources: list[Any] = [rollout for rollout, _ in make().sources.values()]  # type: ignore[misc]
    if data is not None:
        sources = [Path(data).expanduser() / f"{family}_{number}.csv" for number in range(1, len(models) + 1)]
        if missing := [path.name for path in sources if not path.is_file()]:
            raise InputError(f"{data} lacks the authors' source samples {', '.join(missing)}. See docs/papers.md.")
    first = int(problem == "acrobot_rotate")
    return make(**{"sources": sources[first:], "low": models[first:], "eval_episodes": tests} | changes)

"""Telling the user that the observation leaves something out, which its past would show."""

import warnings

from mftorch.data.samples import Samples
from mftorch.errors import MftorchWarning
from mftorch.estimators.memory import memory_length
from mftorch.tasks.task import Task
from mftorch.transfer.low_fidelity import LowFidelity


def advised_history(task: Task, lows: list[LowFidelity]) -> int:
    """The length that the cheap data calls for if the task's `history` is shorter, or else 0.

    A simulator that can be set to a state has been proved to hide nothing. Known equations leave no use for a past.
    """
    if task.equations is not None or task.state_map is not None:
        return 0
    episodes = {low.name: low.cover for low in lows if not low.probe.settable}
    episodes |= {name: source for name, source in task.sources.items() if isinstance(source, Samples)}
    lengths = {name: memory_length(steps, task.layout, task.actions) for name, steps in episodes.items()}
    name = max(lengths, key=lengths.__getitem__, default="")
    if (length := lengths.get(name, 0)) <= (task.loop.history if task.loop else 0):
        return 0
    message = (
        f"In {name}, the past helps to predict the next step, as with a delay or hidden state. Try history={length}."
    )
    warnings.warn(message, MftorchWarning, 4)
    return length

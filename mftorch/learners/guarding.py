"""After a fit to time series without equations, the policy is kept to what they give evidence for."""

import warnings
from typing import TYPE_CHECKING

from mftorch.data.samples import Samples
from mftorch.errors import MftorchWarning
from mftorch.tasks.guard import Guard
from mftorch.tasks.logs import LogsTask

if TYPE_CHECKING:
    from mftorch.learners.base import Learner


def guard_logs(learner: "Learner") -> None:
    task, domain = learner.task, learner.domain
    # A policy that was loaded without its task stays guarded when it is fitted again.
    if not (isinstance(task, LogsTask) or domain.guard) or task.equations is not None or task.loop is not None:
        return
    lent = learner.has_cheap_data or "budget/source_samples" in learner.metrics
    kept = [task.sources[name] for name in sorted(task.sources) if lent and name not in learner.set_aside]
    domain.guard = Guard.of(task, learner.target, [source for source in kept if isinstance(source, Samples)])
    if task.controller is not None:  # it may take an action that no log holds
        domain.usable[:] = True
    if verdict := domain.guard.verdict:
        warnings.warn(verdict, MftorchWarning, 4)

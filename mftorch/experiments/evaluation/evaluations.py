"""What evaluating a saved policy leaves in its run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mftorch.data.files import CHECKPOINT, replacing
from mftorch.experiments.folder import EVALUATIONS, SUMMARY, read_json, write_json
from mftorch.experiments.run import journalled
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import read


def plain(value: Any) -> Any:
    """A result as JSON holds it, with the fields of its dataclasses and named tuples by name."""
    if is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in fields(value) if item.repr}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def record(checkpoint: Path, result: Any) -> None:
    """Add the result to the run folder's list. A checkpoint under a name of the user's own has no such folder."""
    if checkpoint.name == CHECKPOINT:
        path = checkpoint.with_name(EVALUATIONS)
        write_json(path, {"evaluations": [*(read_json(path)["evaluations"] if path.exists() else []), plain(result)]})


@contextmanager
def charging(checkpoint: Path, learner: Learner) -> Iterator[None]:
    """Put the steps that evaluating takes into the saved ledger and the summary, even if an error cuts it short."""
    in_run, ledger = checkpoint.name == CHECKPOINT, learner.ledger
    with journalled(learner, checkpoint.parent) if in_run else nullcontext():
        try:
            yield
        finally:
            totals = {"eval_steps": ledger.eval_steps, "low_steps": ledger.low_steps}
            # Saving the learner would also save whatever was changed in its task for this evaluation.
            content = read(checkpoint)
            content["ledger"] |= totals
            with replacing(checkpoint) as file:
                torch.save(content, file)
            if in_run and (summary := checkpoint.with_name(SUMMARY)).exists():
                write_json(summary, read_json(summary) | totals)

"""A run's metrics: TensorBoard events, metrics.csv, and the arrays behind the report's pictures."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.files import replacing
from mftorch.errors import MftorchError, MftorchWarning
from mftorch.experiments.folder import DETAILS, METRICS
from mftorch.experiments.reports.pictures import details, pixels, policy_figure
from mftorch.experiments.results import RETURN, STEP
from mftorch.experiments.spreadsheets import write_csv
from mftorch.learners.base import Learner

_SECONDS_BETWEEN_IMAGES = 10  # drawing one can take longer than a round


class Logs:
    """The x-axis is high-fidelity steps."""

    def __init__(self, folder: Path, learner: Learner):
        self.folder, self.learner, self.shown = folder, learner, len(learner.history)
        self.undrawn: tuple[int, dict[str, np.ndarray]] | None = None
        self.drawn_at = time.perf_counter()
        self.writer = _writer(folder, int(learner.history[-1][STEP]) + 1 if learner.history else 0)
        self.solver_writer: Any = None

    def scalars(self, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, self.learner.ledger.high_steps)

    def simulated_return(self, steps: int, score: float) -> None:
        """The x-axis of this one is the solver's own steps, so it is a TensorBoard run of its own."""
        if self.solver_writer is None:
            self.solver_writer = _writer(self.folder / "solver", steps)
        self.solver_writer.add_scalar("solver/simulated_return", score, steps)
        self.solver_writer.flush()

    def pictures(self) -> None:
        step, self.shown = self.learner.ledger.high_steps, len(self.learner.history)
        for tag, values in self.learner.metrics.items():
            if isinstance(values, np.ndarray) and values.ndim:
                self.writer.add_histogram(tag, values, step, bins="sturges")
        arrays = details(self.learner)
        with _dispensable(), replacing(self.folder / DETAILS) as file:
            np.savez(file, allow_pickle=False, **arrays)
        self.undrawn = step, arrays
        if time.perf_counter() - self.drawn_at > _SECONDS_BETWEEN_IMAGES:
            self.draw_policy()

    def draw_policy(self) -> None:
        """The latest policy's picture, unless it has been drawn."""
        if self.undrawn is not None and (figure := policy_figure(self.undrawn[1])) is not None:
            self.writer.add_image("policy/actions_and_values", pixels(figure), self.undrawn[0], dataformats="HWC")
        self.undrawn, self.drawn_at = None, time.perf_counter()

    def flush(self) -> None:
        history = self.learner.history
        if self.shown < len(history):
            self.pictures()
        self.writer.flush()
        tags = [STEP, *sorted({tag for row in history for tag in row} - {STEP})]
        with _dispensable():
            write_csv(self.folder / METRICS, [tags, *([_whole(row.get(tag)) for tag in tags] for row in history)])

    def hyper_parameters(self) -> None:
        from torch.utils.tensorboard.summary import hparams

        learner = self.learner
        named = {"learner": type(learner).__name__, "q": type(learner.q).__name__, "seed": learner.seed}
        named |= {"gamma": learner.task.gamma, "device": learner.device}
        for prefix, options in zip(("learner", "q"), learner.written_options(), strict=True):
            named |= {f"{prefix}.{name}": value for name, value in options.items()}
        plain = {name: value if isinstance(value, bool | int | float) else str(value) for name, value in named.items()}
        # add_hparams would write a second run in a subfolder, with a second copy of each metric.
        for summary in hparams(plain, dict.fromkeys((RETURN, "rollout/ep_rew_mean", "train/loss"), 0)):
            self.writer.file_writer.add_summary(summary, learner.ledger.high_steps)

    def close(self) -> None:
        for writer in filter(None, (self.writer, self.solver_writer)):
            writer.close()


def _writer(folder: Path, redone: int) -> Any:
    """TensorBoard drops what an interrupted run had logged from the step `redone` on."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from torch.utils.tensorboard import SummaryWriter

    earlier = [int(path.name.split(".")[3]) for path in folder.glob("events.out.tfevents.[0-9]*.*")]
    if int(time.time()) in earlier:
        time.sleep(1)  # TensorBoard reads its files in the order of the second in their names
    writer: Any = SummaryWriter(str(folder))
    # TensorBoard takes the first start that it reads for that of the run, and purges only at later ones.
    for _ in range(2 * bool(earlier)):
        writer.file_writer.add_event(Event(step=redone, session_log=SessionLog(status=SessionLog.START)))
    return writer


@contextmanager
def _dispensable() -> Iterator[None]:
    """For a file that is written again in full each time. A spreadsheet that holds it open must not stop the run."""
    try:
        yield
    except MftorchError as error:
        warnings.warn(f"{error} It is written again with the next round, or by mftorch resume.", MftorchWarning, 2)


def _whole(value: float | None) -> float | None:
    return int(value) if value is not None and float(value).is_integer() else value

"""A run's metrics: TensorBoard events, metrics.csv, and the arrays behind the report's pictures."""

import time
from pathlib import Path

import numpy as np

from mftorch.data.files import replacing
from mftorch.experiments.folder import DETAILS, METRICS
from mftorch.experiments.pictures import details, pixels, policy_figure
from mftorch.experiments.results import RETURN, STEP
from mftorch.experiments.spreadsheets import write_csv
from mftorch.learners.base import Learner

_SECONDS_BETWEEN_IMAGES = 10  # drawing one can take longer than a round


class Logs:
    """The x-axis is high-fidelity steps."""

    def __init__(self, folder: Path, learner: Learner):
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.learner, self.shown = folder, learner, len(learner.history)
        self.undrawn: tuple[int, dict[str, np.ndarray]] | None = None
        self.drawn_at = time.perf_counter()
        # With purge_step, TensorBoard drops what an interrupted round had logged.
        earlier = [int(path.name.split(".")[3]) for path in folder.glob("events.out.tfevents.[0-9]*.*")]
        redone = (int(learner.history[-1][STEP]) + 1 if learner.history else 0) if earlier else None
        if int(time.time()) in earlier:
            time.sleep(1)  # TensorBoard reads its files in the order of the second in their names
        self.writer = SummaryWriter(str(folder), purge_step=redone)

    def scalars(self, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, self.learner.ledger.high_steps)

    def pictures(self) -> None:
        step, self.shown = self.learner.ledger.high_steps, len(self.learner.history)
        for tag, values in self.learner.metrics.items():
            if isinstance(values, np.ndarray) and values.ndim:
                self.writer.add_histogram(tag, values, step, bins="sturges")
        arrays = details(self.learner)
        with replacing(self.folder / DETAILS) as file:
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
            self.writer.file_writer.add_summary(summary, learner.ledger.high_steps)  # type: ignore[attr-defined]

    def close(self) -> None:
        self.writer.close()


def _whole(value: float | None) -> float | None:
    return int(value) if value is not None and float(value).is_integer() else value

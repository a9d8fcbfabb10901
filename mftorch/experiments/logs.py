"""A run's metrics, in TensorBoard and in metrics.csv."""

import csv
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.files import replacing
from mftorch.experiments.pictures import policy_figure
from mftorch.learners.base import Learner

STEP = "budget/high_steps"


class Logs:
    """The x-axis is high-fidelity steps."""

    def __init__(self, folder: Path):
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.writer = folder, SummaryWriter(str(folder))

    def round(self, learner: Learner) -> None:
        step = learner.ledger.high_steps
        for tag, value in learner.history[-1].items():
            self.writer.add_scalar(tag, value, step)
        for tag, values in learner.metrics.items():
            if isinstance(values, np.ndarray) and values.ndim:
                self.writer.add_histogram(tag, values, step, bins="sturges")
        if (figure := policy_figure(learner)) is not None:
            from matplotlib.backends.backend_agg import FigureCanvasAgg

            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            self.writer.add_image(
                "policy/actions_and_values", np.asarray(canvas.buffer_rgba()), step, dataformats="HWC"
            )
        self.writer.flush()
        self._write_table(learner.history)

    def hyper_parameters(self, settings: dict[str, Any], results: dict[str, float], step: int) -> None:
        from torch.utils.tensorboard.summary import hparams

        plain = {
            name: value if isinstance(value, bool | int | float) else str(value) for name, value in settings.items()
        }
        # add_hparams would write a second run in a subfolder, with a second copy of each metric.
        for summary in hparams(plain, results):
            self.writer.file_writer.add_summary(summary, step)  # type: ignore[union-attr]

    def close(self) -> None:
        self.writer.close()

    def _write_table(self, history: list[dict[str, float]]) -> None:
        text = StringIO()
        table = csv.DictWriter(text, [STEP, *sorted({tag for row in history for tag in row} - {STEP})])
        table.writeheader()
        table.writerows({tag: f"{value:.10g}" for tag, value in row.items()} for row in history)
        with replacing(self.folder / "metrics.csv") as file:
            file.write(text.getvalue().encode())

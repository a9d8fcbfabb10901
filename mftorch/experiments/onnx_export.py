"""A policy as an ONNX file, which runs without mftorch or PyTorch."""

import json
import warnings
from importlib.util import find_spec
from io import BytesIO
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.files import replacing
from mftorch.errors import InputError, MftorchError
from mftorch.learners.anchors import states_around
from mftorch.learners.base import Learner
from mftorch.models.network import NetworkValues

MOST_STATES = 200_000  # with no more than this, the file lists the values of every state
_CHECKED_STATES = 300


def export_onnx(learner: Learner, path: str | PathLike[str]) -> list[str]:
    """Write the greedy policy once ONNX Runtime has reproduced it, and return the names of the file's inputs.

    The input `observations` is (N, D) float64 in the task's own units. The outputs are `actions`, as the
    environment takes them, and `q_values` (N, A), with minus infinity for illegal actions. An action mask on
    discrete states is stored in the file. On others it is Python code, which ONNX cannot hold, so the file then
    requires the (N, A) boolean input `legal`.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Exporting to ONNX needs more packages: pip install '.[onnx]' in mftorch's folder")
    import onnx

    task, layout = learner.task, learner.task.layout
    listed = layout.discrete.all() and prod((layout.high - layout.low + 1).tolist()) <= MOST_STATES
    policy = _Policy(_Listed(learner) if listed else _Traced(learner), task.actions.values)
    seen = learner.target.states if len(learner.target) else np.clip(0.0, layout.low, layout.high)[None]
    rng = np.random.default_rng(0)
    states = np.r_[rng.choice(seen, 2), states_around(seen, layout, _CHECKED_STATES, rng)]
    inputs = {"observations": states}
    if task.action_mask is not None and not listed:
        inputs["legal"] = task.allowed(states)
    outputs, buffer = ["actions", "q_values"], BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The tracing exporter is ten times quicker than the newer one. What it warns of, the check below rules out.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                policy,
                tuple(torch.from_numpy(values[:2]) for values in inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={name: {0: "N"} for name in (*inputs, *outputs)},
                opset_version=17,
                dynamo=False,
            )
        except RuntimeError as error:
            raise MftorchError(f"ONNX cannot express this network: {error}") from None
    model = onnx.load_from_string(buffer.getvalue())
    facts = {"observation_names": list(layout.names), "actions": task.actions.values.tolist()}
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    content = model.SerializeToString()
    _check(content, inputs, np.where(learner.allowed(states), learner.trained()(states), -np.inf))
    with replacing(Path(path)) as file:
        file.write(content)
    return list(inputs)


def _check(content: bytes, inputs: dict[str, np.ndarray], wanted: np.ndarray) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    finite = wanted[np.isfinite(wanted)]
    tolerance = 1e-3 * np.ptp(finite) + 1e-6 * np.abs(finite).max() if len(finite) else 0.0
    if not np.allclose(session.run(["q_values"], inputs)[0], wanted, rtol=0, atol=tolerance):
        raise MftorchError("ONNX Runtime gives other values than the policy, so nothing was written. Export a table.")


class _Policy(nn.Module):
    def __init__(self, values: nn.Module, actions: np.ndarray):
        super().__init__()
        self.values, self.actions = values, torch.tensor(actions)

    def forward(self, states: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values = self.values(states)
        if legal is not None:
            values = values.masked_fill(~legal, -torch.inf)
        return self.actions[values.argmax(1)], values


class _Listed(nn.Module):
    """The legal values of every state of a discrete space, from a Q-function of any kind."""

    def __init__(self, learner: Learner):
        super().__init__()
        layout = learner.task.layout
        sizes = (layout.high - layout.low + 1).astype(int)
        states = np.indices(sizes).reshape(len(sizes), -1).T + layout.low
        self.table = torch.tensor(np.where(learner.allowed(states), learner.trained()(states), -np.inf))
        self.low, self.high = torch.tensor(layout.low), torch.tensor(layout.high)
        self.strides = torch.tensor(len(states) / np.cumprod(sizes))

    def forward(self, states: Tensor) -> Tensor:
        # A label outside the space must fail, and not wrap around to another state's row.
        outside = ((states < self.low) | (states > self.high)).double() * 2 * len(self.table)
        return self.table[((states - self.low).abs() * self.strides + outside).sum(1).long()]


class _Traced(nn.Module):
    """The network's own features and head, behind its scaling."""

    def __init__(self, learner: Learner):
        super().__init__()
        trained = learner.trained()
        if not isinstance(trained, NetworkValues):
            raise InputError("Beyond small discrete spaces, only q=network can be exported to ONNX. Export a table.")
        fitted: Any = learner.q.restore(trained.state_dict(), learner.task.layout, torch.device("cpu"))
        self.fitted, self.body = fitted, fitted.features.body
        self.barred = torch.tensor(np.where(learner.usable, 0, -np.inf))

    def forward(self, states: Tensor) -> Tensor:
        return self.fitted.of_tensor(states) + self.barred

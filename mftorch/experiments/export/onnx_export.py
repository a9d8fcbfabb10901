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
from mftorch.data.transitions import LARGEST
from mftorch.errors import InputError, MftorchError
from mftorch.experiments.export.onnx_loop import LoopGraph
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import plain
from mftorch.solvers.anchors import states_around
from mftorch.solvers.restoring import restore_task_policy

MOST_STATES = 200_000  # with no more than this, the file lists the values of every state
_CHECKED_STATES = 300


def export_onnx(learner: Learner, path: str | PathLike[str], explore: bool = False) -> list[str]:
    """Write the greedy policy once ONNX Runtime has reproduced it, and return the names of the file's inputs.

    The input `observations` is (N, D) float64 in the task's own units. The outputs are `actions`, as the
    environment takes them, and for listed actions `q_values` (N, A), with minus infinity for illegal ones. An action
    mask on discrete states is stored in the file. On others it is code, which ONNX cannot hold, so the file then
    requires the (N, A) boolean input `legal`. Likewise a policy that follows a controller requires that one's (N,)
    actions as `controller`. An input that `predict` would refuse makes the file fail.

    For a task with `controller`, `safe`, `history` or `max_action_change`, the input `controller` is (N, K). A policy
    that depends on the past takes `memory`, which is zeros as an episode starts and then the output `next_memory`.
    With `explore` it takes (N, K) standard normal `noise`, and adds as much of it as the learner would.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Exporting to ONNX needs more packages: pip install '.[onnx]' in mftorch's folder")
    import onnx

    task, layout, codec = learner.task, learner.task.layout, learner.task.actions
    listed = layout.discrete.all() and prod((layout.high - layout.low + 1).tolist()) <= MOST_STATES
    seen = learner.target.states if len(learner.target) else np.clip(0.0, layout.low, layout.high)[None]
    rng = np.random.default_rng(0)
    states = np.r_[rng.choice(seen, 2), states_around(seen, layout, _CHECKED_STATES, rng)]
    if task.loop is not None:
        states = states[task.allowed(states).any(1)] if task.masked else states
        graph = LoopGraph(_on_the_cpu(learner, learner.behaviour_policy if explore else None))
        policy, outputs, further = _Policy(learner, graph), graph.outputs, graph.examples(states, explore, rng)
        inputs, wanted = (
            {"observations": states} | further,
            graph.decided(states, **further)[1].reshape(-1, *codec.space.shape or ()),
        )
    elif explore:
        raise InputError("Only the policy of a task with controller, safe, history or max_action_change can explore.")
    elif codec.continuous:
        policy, outputs, inputs = _Policy(learner, _Acting(learner)), ["actions"], {"observations": states}
        wanted = codec.decode_all(learner.best_actions(states))
    else:
        allowed = learner.domain.allowed(states)
        states, allowed = states[allowed.any(1)], allowed[allowed.any(1)]
        policy = _Policy(learner, _Choosing(_Listed(learner) if listed else _Traced(learner), learner))
        outputs, wanted = ["actions", "q_values"], learner.domain.legal_values(states, learner.trained())
        inputs = {"observations": states} | ({"legal": allowed} if task.masked and not listed else {})
    if learner.domain.guard and learner.domain.guard.controlled and task.controller:
        inputs["controller"] = task.controller.at(states)[:, 0]
    buffer, policy.names = BytesIO(), list(inputs)[1:]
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
    facts = {"observation_names": list(layout.names), "actions": codec.facts}
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    content = model.SerializeToString()
    _check(content, inputs, "q_values" if "q_values" in outputs else "actions", wanted)
    with replacing(Path(path)) as file:
        file.write(content)
    return list(inputs)


def _check(content: bytes, inputs: dict[str, np.ndarray], output: str, wanted: np.ndarray) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    finite = wanted[np.isfinite(wanted)]
    tolerance = 1e-3 * np.ptp(finite) + 1e-6 * np.abs(finite).max() if len(finite) else 0.0
    if not np.allclose(session.run([output], inputs)[0], wanted, rtol=0, atol=tolerance):
        raise MftorchError("ONNX Runtime gives other values than the policy, so nothing was written. Export a table.")


def _required(valid: Tensor) -> Tensor:
    """(N,) zeros. Where a row is not `valid`, computing them fails, which is the one error that ONNX has."""
    return torch.zeros(1, dtype=torch.float64)[(~valid).long()]


class _Policy(nn.Module):
    """Refuses numbers that are not finite, and labels that are not the space's."""

    names: list[str]  # of the further inputs

    def __init__(self, learner: Learner, inner: nn.Module):
        super().__init__()
        layout, self.inner = learner.task.layout, inner
        self.labelled = torch.tensor(layout.discrete)
        self.low, self.high = (
            torch.tensor(np.where(layout.discrete, *pair)) for pair in ((layout.low, -LARGEST), (layout.high, LARGEST))
        )

    def forward(self, states: Tensor, *further: Tensor) -> Any:
        valid = (states >= self.low) & (states <= self.high) & ((states == states.round()) | ~self.labelled)
        given, valid = dict(zip(self.names, further, strict=True)), valid.all(1)
        for name in given.keys() & {"controller", "memory", "noise"}:
            finite = given[name].abs() < LARGEST
            valid = valid & (finite.all(1) if finite.ndim > 1 else finite)
        return self.inner(states + _required(valid)[:, None], **given)


class _Choosing(nn.Module):
    def __init__(self, values: nn.Module, learner: Learner):
        super().__init__()
        self.values, self.actions, self.guard = values, torch.tensor(learner.task.actions.values), learner.domain.guard

    def forward(
        self, states: Tensor, legal: Tensor | None = None, controller: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        values = self.values(states)
        if legal is not None:
            values = values.masked_fill(~legal, -torch.inf)
        if self.guard is not None:
            values = values.masked_fill(~self.guard.narrowed(states, values > -torch.inf, controller), -torch.inf)
        values = values + _required(values.amax(1) > -torch.inf)[:, None]
        return self.actions[values.argmax(1)], values


class _Acting(nn.Module):
    def __init__(self, learner: Learner):
        super().__init__()
        self.actor, self.codec, self.guard = _on_the_cpu(learner), learner.task.actions, learner.domain.guard

    def forward(self, states: Tensor, controller: Tensor | None = None) -> Tensor:
        codec: Any = self.codec
        centre, reach, low, high = map(torch.tensor, (codec.centre, codec.reach, codec.low, codec.high))
        actions = torch.minimum(torch.maximum(centre + reach * self.actor.of_tensor(states).double(), low), high)
        actions = actions if self.guard is None else self.guard.vetted(states, actions, controller)
        kind = torch.from_numpy(np.zeros(0, codec.space.dtype))
        return (actions if kind.is_floating_point() else actions.round()).to(kind).reshape(-1, *codec.space.shape)


class _Listed(nn.Module):
    """The legal values of every state of a discrete space, from a Q-function of any kind."""

    def __init__(self, learner: Learner):
        super().__init__()
        layout = learner.task.layout
        sizes = (layout.high - layout.low + 1).astype(int)
        states = np.indices(sizes).reshape(len(sizes), -1).T + layout.low
        self.table = torch.tensor(np.where(learner.domain.allowed(states), learner.trained()(states), -np.inf))
        self.low, self.strides = torch.tensor(layout.low), torch.tensor(len(states) / np.cumprod(sizes))

    def forward(self, states: Tensor) -> Tensor:
        return self.table[((states - self.low) * self.strides).sum(1).long()]


class _Traced(nn.Module):
    """The network itself, behind its scaling."""

    def __init__(self, learner: Learner):
        super().__init__()
        self.fitted, self.barred = _on_the_cpu(learner), torch.tensor(np.where(learner.domain.usable, 0, -np.inf))

    def forward(self, states: Tensor) -> Tensor:
        return self.fitted.of_tensor(states) + self.barred


def _on_the_cpu(learner: Learner, policy: Any = None) -> Any:
    state, task = plain((policy or learner.trained()).state_dict()), learner.task
    return restore_task_policy(state, task, learner.q, torch.device("cpu"))

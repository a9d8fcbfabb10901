"""Rebuilding a saved policy of any kind."""

from typing import Any

import numpy as np
import torch
from torch import nn

from mftorch.data.labels import Labels
from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.devices import training
from mftorch.models.q.actor import Actor, Critic, NetworkActor
from mftorch.models.q.features import Features
from mftorch.models.q.grid import Grid, GridValues
from mftorch.models.q.layers import Inputs, Layers, Scale
from mftorch.models.q.mapped import MappedActor, MappedValues, StateMap
from mftorch.models.q.network import Network
from mftorch.models.q.q_function import QFunction
from mftorch.models.q.q_network import QNetwork
from mftorch.models.q.residual import CorrectedActor, CorrectedValues, Residual
from mftorch.models.q.table import CountedValues
from mftorch.solvers.constant import ConstantValues
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.solver import Trained
from mftorch.tasks.domain import LoopDomain
from mftorch.tasks.task import Task


def restore_task_policy(state: dict[str, Any], task: Task, q: QFunction, device: torch.device) -> Trained | LoopPolicy:
    """A learner's own policy."""
    if state.get("kind") != "loop":
        return restore_policy(state, task.layout, task, q, device)
    assert task.loop is not None
    base = state["base"] and restore_policy(state["base"], task.loop.layout, task, q, device)
    unit, box = np.asarray(state["unit"]), None if state["box"] is None else np.asarray(state["box"])
    return LoopPolicy(task.loop, unit, base, state["share"], state["margin"], box, state["dither"])


def restore_policy(state: dict[str, Any], layout: Layout, task: Task, q: QFunction, device: torch.device) -> Trained:
    """`state` is that of a policy on the states of `layout`."""
    actions = LoopDomain(task).actions if task.loop else task.actions

    def layers(name: str, outputs: int, kind: str) -> Layers:
        assert isinstance(q, Network)
        with training(0, device):
            return q.layers(inputs.width, outputs, kind).restore(state[name]).to(device).frozen()

    if "counted" in state:
        return CountedValues(Labels(layout), state["counted"].numpy())
    inputs = Inputs(layout, device).load_state_dict(state["inputs"]) if "inputs" in state else Inputs(layout, device)
    match state.get("kind", "mapped" if state.get("mapped") else None):
        case "constant":
            return ConstantValues(state["scores"].numpy())
        case "grid":
            return GridValues(Grid([axis.numpy() for axis in state["axes"]], layout.periods), state["table"].numpy())
        case "q_network":
            return QNetwork(inputs, layers("layers", 1 + len(actions), "normed"), Scale(**state["scale"]))
        case "actor":
            critic, size = None, actions.size
            if "value" in state:
                curvature = layers("curvature", 1 + size * (size + 1) // 2, "smooth")
                critic = Critic(layers("value", 1, "smooth"), Scale(**state["scale"]), curvature, state["unit"])
            return NetworkActor(actions.box, inputs, layers("mean", size, state["body"]), critic)
        case "corrected":
            base, saved = restore_policy(state["base"], layout, task, q, device), state["residual"]
            features = Features.restore(saved["features"], layout, lambda _: nn.Hardtanh(-3, 3), device)
            residual = Residual(features, saved["weights"].to(device))
            if isinstance(base, Actor):
                return CorrectedActor(base, residual, state["steepness"], state["reach"])
            return CorrectedValues(base, residual)
        case "mapped":
            mapping = _state_map(state.get("map"), task)
            low = restore_policy(state["low"], mapping.layout, task, q, device)
            return MappedActor(low, mapping) if isinstance(low, Actor) else MappedValues(low, mapping)
    return q.restore(state, layout, device)


def _state_map(saved: dict[str, Any] | None, task: Task) -> StateMap:
    """Checkpoints before version 3 held neither the simulator's layout nor a matrix."""
    matrix = None if saved is None or saved["matrix"] is None else saved["matrix"].numpy()
    if matrix is None and task.state_map is None:
        raise InputError("This policy acts through a state map. Load it with its task.")
    if saved is None:
        return StateMap(task.simulators[0].observations.layout, task.low_states)
    facts: dict[str, Any] = {
        name: tuple(part) if name == "names" else np.asarray(part) for name, part in saved["layout"].items()
    }
    return StateMap(Layout(**facts), task.low_states, matrix)

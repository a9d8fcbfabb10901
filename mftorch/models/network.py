"""The neural Q-function: a network's features and radial basis features, under one linear layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.descent import Descent, PerceptronDescent, perceptron
from mftorch.models.devices import on_device, training
from mftorch.models.features import Features
from mftorch.models.last_layer import Head, LastLayer
from mftorch.models.layers import Body, Layers, body
from mftorch.models.one_state import OneState
from mftorch.models.q_function import ActionValues, Design, QFunction, Regression
from mftorch.models.scaling import Scaling
from mftorch.settings import NetworkSettings

_WIDTH, _SMOOTH_WIDTH = 96, 64  # policy gradients gain more from further steps than from further units
_CHUNK_ROWS = 1024
# The network is trained when these shares of the iterations are done.
_PASSES, _ROUGH_PASSES = (1 / 3, 1 / 2, 2 / 3, 5 / 6), (1 / 2,)


class Network(QFunction):
    """Gradient steps train the network's features. The last layer is solved in closed form, which makes
    the hundreds of Bellman iterations between them cheap.

    `network` takes the number of inputs and returns a module from (N, inputs) standardised states to (N, F)
    features, for any F. The default has two hidden layers. See NetworkSettings for the other options.
    """

    name, has_styles = "network", True
    warm_up_rows, most_rows = 50_000, 400_000

    def __init__(self, network: Callable[[int], nn.Module] | None = None, **settings: Any):
        if isinstance(network, nn.Module) or not (network is None or callable(network)):
            raise InputError("network must be a class or function that takes the number of inputs and makes a module.")
        self.network = network
        self.settings = NetworkSettings.of(type(self).__name__, settings)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss of each entry, for standardised values, or (N, 2) values and advantages."""
        return (predictions - targets).square()

    def width(self, kind: str = "plain") -> int:
        return self.settings.width or (_SMOOTH_WIDTH if kind == "smooth" else _WIDTH)

    def body(self, inputs: int, seed: int = 0) -> nn.Module:
        with training(seed, torch.device("cpu")):
            return (perceptron(inputs, self.width()) if self.network is None else self.network(inputs)).float()

    def layers(self, inputs: int, outputs: int, kind: str) -> Layers:
        """A network for a solver that trains on rollouts. `kind` chooses the default body."""
        return Layers(self.network or self.default_body(kind), inputs, outputs, kind)

    def default_body(self, kind: str) -> Body:
        return partial(body, width=self.width(kind), kind=kind)

    def check(self, layout: Layout) -> None:
        inputs = Scaling(layout, np.zeros(len(layout)), np.ones(len(layout))).width
        try:
            shape = self.body(inputs).eval()(torch.zeros(2, inputs, dtype=torch.float32)).shape
        except (TypeError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"network({inputs}) must make a module that takes (N, {inputs}) inputs: {error}"
            ) from error
        if len(shape) != 2 or shape[0] != 2:
            raise InputError(f"The network must return (N, features), but gave {tuple(shape)} for N = 2.")

    def regression(self, design: Design, like: ActionValues | None = None) -> Regression:
        return _Regression(self, design, like.features if isinstance(like, NetworkValues) else None)

    def mean_regression(self, design: Design) -> Regression:
        return _MeanRegression(self, design, None)

    def restore(self, state: dict[str, Any], layout: Layout, device: torch.device) -> ActionValues:
        features = Features.restore(state["features"], layout, self.body, device)
        head = Head(**on_device(state["head"], device))
        return NetworkValues(features, head, state["offset"], self.network is None)

    def options(self) -> dict[str, Any]:
        return asdict(self.settings)


class Auto(Network):
    """The default: a network, unless the task is small and discrete, where a table is exact."""

    name = "auto"


@dataclass
class NetworkValues(ActionValues):
    features: Features
    head: Head
    offset: float
    default_body: bool

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self._one_state(states) if len(states) == 1 and self.default_body else self._batch(states)

    def of_tensor(self, states: Any) -> Tensor:
        return self.head(self.features(self.features.scaling(states).float())) + self.offset

    @cached_property
    def _one_state(self) -> OneState:
        return OneState(self.features, self.head, self.offset)

    @torch.inference_mode()
    def _batch(self, states: np.ndarray) -> np.ndarray:
        values = np.empty((len(states), len(self.head.roots)))
        for start in range(0, len(states), _CHUNK_ROWS):
            features = self.features(self.features.inputs(states[start : start + _CHUNK_ROWS]))
            values[start : start + _CHUNK_ROWS] = self.head(features).cpu().numpy()
        return values + self.offset

    def state_dict(self) -> dict[str, Any]:
        return {"features": self.features.state_dict(), "head": vars(self.head), "offset": self.offset}


class _Regression(Regression):
    def __init__(self, kind: Network, design: Design, features: Features | None):
        self.kind, self.design, self.count = kind, design, 0
        settings, device = kind.settings, design.device
        keep = features is not None or not settings.steps
        shares = () if keep else _ROUGH_PASSES if design.rough else _PASSES
        self.passes = {int(share * design.iterations) for share in shares}
        self.features = features or Features.covering(
            design.layout, design.states, settings.centres, kind.body, device, design.rng
        )
        # The rows are sorted by action, so that each action's rows are one block.
        order = np.argsort(design.actions, kind="stable")
        self.order, self.actions = (torch.as_tensor(x, device=device) for x in (order, design.actions[order]))
        self.weights = torch.as_tensor(design.weights[order] / design.weights.mean(), device=device).float()
        self.sizes = np.bincount(design.actions, minlength=design.action_count).tolist()
        self.inputs, self.queries = (self.features.inputs(design.states[order]), self.features.inputs(design.queries))
        self.descent: Descent | None = None
        self._prepare()

    @torch.no_grad()
    def _prepare(self) -> None:
        caution = 0.0 if self.features.exact else self.kind.settings.caution
        local = len(self.features.centres)
        self.layer = LastLayer(self._features(self.inputs), self.sizes, self.weights, local, caution)
        self.query_features = self._features(self.queries)
        self.leverage: Tensor | None = None
        self.shares: dict[bool, tuple[Tensor, Tensor]] = {}  # for each setting of `cautious`

    def _leverage(self) -> Tensor:
        return torch.cat([self.head.leverage(part) for part in self.query_features.split(_CHUNK_ROWS)], 1)

    def _features(self, inputs: Tensor) -> Tensor:
        result = inputs.new_empty(len(inputs), self.features(inputs[:1]).shape[1])
        for part, rows in zip(result.split(_CHUNK_ROWS), inputs.split(_CHUNK_ROWS), strict=True):
            part.copy_(self.features(rows))
        return result

    def fit(self, targets: Tensor) -> Tensor:
        targets = targets[self.order]
        if self.count in self.passes:
            self._train(targets)
            del self.layer, self.query_features
            self._prepare()
        self.count += 1
        cautious = self.cautious
        measure = cautious not in self.shares or self.count % 10 == 0 or self.count == self.design.iterations
        self.head = self.layer.solve(targets, measure, cautious)
        if cautious not in self.shares:
            self.leverage = self._leverage() if self.leverage is None else self.leverage
            self.shares[cautious] = self.head.shares(self.leverage)
        return self.head(self.query_features, self.shares[cautious])

    def result(self, offset: float = 0.0) -> ActionValues:
        return NetworkValues(self.features, self.head, offset, self.kind.network is None)

    @torch.no_grad()
    def _train(self, targets: Tensor) -> None:
        """Teach the network each state's value and each target's lead over it, both at unit scale.

        Where values are large and action gaps small, features trained on the targets alone miss the gaps.
        """
        settings, body, device = self.kind.settings, self.features.body, self.design.device
        head = self.layer.solve(targets, measure=False)
        values = head.linear(self.layer.features).amax(1)
        goals = torch.stack([values, targets - values], 1)
        goals = ((goals - goals.mean(0)) / goals.std(0, correction=0).clamp(min=1e-6 * head.spread)).float()
        columns = torch.stack([torch.full_like(self.actions, self.design.action_count), self.actions], 1)
        chances = self.weights.double().cumsum(0)
        draws = torch.as_tensor(self.design.rng.random((settings.steps, settings.batch_size)), device=device)
        batches = torch.searchsorted(chances, draws * chances[-1])
        with training(int(self.design.rng.integers(2**62)), device), torch.no_grad():
            if self.descent is None:
                top = nn.Linear(body(self.inputs[:1]).shape[1], self.design.action_count + 1, dtype=torch.float32)
                usual = self.kind.network is None and type(self.kind).loss is Network.loss
                self.descent = (PerceptronDescent if usual else Descent)(body, top.to(device), self.kind.loss)
            body.train()
            for step, batch in enumerate(zip(batches, columns[batches], goals[batches], strict=True)):
                rate = settings.learning_rate * min(1, 2 - 2 * step / settings.steps)
                self.descent.step(self.inputs.index_select(0, batch[0]), batch[1], batch[2], rate)
        self.features.standardise(self.inputs[:: max(1, len(self.inputs) // 4096)])


class _MeanRegression(_Regression):
    def _leverage(self) -> Tensor:
        return torch.zeros_like(self.queries[:, 0])

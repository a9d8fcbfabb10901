"""The neural Q-function: a network's features and radial basis features, under one linear layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.adam import Adam
from mftorch.models.devices import on_device, training
from mftorch.models.q.features import Features
from mftorch.models.q.last_layer import Head, LastLayer
from mftorch.models.q.layers import Body, Layers, Stack, body
from mftorch.models.q.losses import Loss, WorkingTargets, best_constant, is_squared_error
from mftorch.models.q.q_function import ActionValues, Design, QFunction, Regression, outputs_of
from mftorch.models.scaling import Scaling
from mftorch.settings import NetworkSettings

_WIDTH, _SMOOTH_WIDTH = 96, 64  # policy gradients gain more from further steps than from further units
_CHUNK_ROWS = 1024
# The network is trained when these shares of the iterations are done.
_PASSES, _ROUGH_PASSES = (1 / 3, 1 / 2, 2 / 3, 5 / 6), (1 / 2,)
_LOSS_STEPS = 100  # toward the minimum of a loss of the user's own, in all iterations together


class Network(QFunction):
    """Gradient steps train the network's features. The last layer is solved in closed form, which makes
    the hundreds of Bellman iterations between them cheap.

    `network` takes the number of inputs and returns a module from (N, inputs) standardised states to (N, F)
    features, for any F. The default has two hidden layers. See NetworkSettings for the other options.
    """

    name, has_backup_rules = "network", True
    warm_up_rows, most_rows = 50_000, 400_000

    def __init__(self, network: Callable[[int], nn.Module] | None = None, **settings: Any):
        if isinstance(network, nn.Module) or not (network is None or callable(network)):
            raise InputError("network must be a class or function that takes the number of inputs and makes a module.")
        self.network = network
        self.settings = NetworkSettings.of(type(self).__name__, settings)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss of each entry of (N, C) standardised values. Every layer is fitted to it."""
        return (predictions - targets).square()

    @property
    def own_loss(self) -> Loss | None:
        return None if is_squared_error(self.loss) else self.loss

    def typical(self, errors: Tensor, spread: float) -> Tensor:
        """The constant that fits the (N,) `errors` best, of values that have this `spread`."""
        if (loss := self.own_loss) is None or not spread:
            return errors.mean()
        return best_constant(loss, errors / spread) * spread

    def width(self, kind: str = "plain") -> int:
        return self.settings.width or (_SMOOTH_WIDTH if kind == "smooth" else _WIDTH)

    def body(self, inputs: int, seed: int = 0) -> nn.Module:
        with training(seed, torch.device("cpu")):
            return (_perceptron(inputs, self.width()) if self.network is None else self.network(inputs)).float()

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
        return _Regression(self, design, like.features if isinstance(like, NetworkValues) else None, self.own_loss)

    def mean_regression(self, design: Design) -> Regression:
        return _MeanRegression(self, design, None, None)

    def restore(self, state: dict[str, Any], layout: Layout, device: torch.device) -> ActionValues:
        features = Features.restore(state["features"], layout, self.body, device)
        head = Head.restore(on_device(state["head"], device))
        return NetworkValues(features, head, state["offset"])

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

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self._forward, self.features.inputs, states)

    def ranking(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self._scores, self.features.inputs, states)

    def of_tensor(self, states: Any) -> Tensor:
        return self._forward(self.features.scaling(states).float())

    def _forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.features(inputs)) + self.offset

    def _scores(self, inputs: Tensor) -> Tensor:
        return self.head.standardised(self.features(inputs))

    def state_dict(self) -> dict[str, Any]:
        return {"features": self.features.state_dict(), "head": self.head.state_dict(), "offset": self.offset}


class _Regression(Regression):
    def __init__(self, kind: Network, design: Design, features: Features | None, loss: Loss | None):
        self.kind, self.design, self.count = kind, design, 0
        self.loss, self.working = loss, loss and WorkingTargets(loss)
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
        self.training: tuple[nn.Linear, Adam] | None = None  # a top layer for the body, and their optimiser
        self._prepare()

    @torch.no_grad()
    def _prepare(self) -> None:
        caution = 0.0 if self.features.exact else self.kind.settings.caution
        local = len(self.features.centres)
        self.layer = LastLayer(self._features(self.inputs), self.sizes, self.weights, local, caution)
        self.query_features = self._features(self.queries)
        self.errors: Tensor | None = None  # the standard errors at the queries
        self.measured = False  # the local error is known

    def _errors(self) -> Tensor:
        parts = [self.head.standard_errors(part) for part in self.query_features.split(_CHUNK_ROWS)]
        return torch.cat(parts).T.contiguous().T  # laid out as the values are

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
        measure = not self.measured or self.count % 10 == 0 or self.count == self.design.iterations
        self.head, self.measured = self.layer.solve(self._working(targets), measure, self.pessimistic), self.pessimistic
        self.errors = self._errors() if self.errors is None else self.errors
        return self.head(self.query_features, self.errors)

    def result(self, offset: float = 0.0) -> ActionValues:
        return NetworkValues(self.features.frozen(), self.head, offset)

    def _working(self, targets: Tensor) -> Tensor:
        """What the last layer must fit by least squares, so as to minimise the loss."""
        if self.working is None:
            return targets
        return self.working(targets, self.layer.fitted, -(-_LOSS_STEPS // self.design.iterations))

    @torch.no_grad()
    def _train(self, targets: Tensor) -> None:
        """Teach the network each state's value and each target's lead over it, both at unit scale.

        Where values are large and action gaps small, features trained on the targets alone miss the gaps.
        """
        settings, body, device = self.kind.settings, self.features.body, self.design.device
        head = self.layer.solve(self._working(targets), measure=False)
        values = head.linear(self.layer.features).amax(1)
        goals = torch.stack([values, targets - values], 1)
        goals = ((goals - goals.mean(0)) / goals.std(0, correction=0).clamp(min=1e-6 * head.spread)).float()
        columns = torch.stack([torch.full_like(self.actions, self.design.action_count), self.actions], 1)
        chances = self.weights.double().cumsum(0)
        draws = torch.as_tensor(self.design.rng.random((settings.steps, settings.batch_size)), device=device)
        batches = torch.searchsorted(chances, draws * chances[-1])
        loss = self.loss or partial(Network.loss, self.kind)
        with training(int(self.design.rng.integers(2**62)), device):
            if self.training is None:
                top = nn.Linear(body(self.inputs[:1]).shape[1], self.design.action_count + 1, dtype=torch.float32)
                self.training = top.to(device), Adam([*body.parameters(), *top.parameters()])
            top, adam = self.training
            body.train()
            for step, (rows, asked, wanted) in enumerate(zip(batches, columns[batches], goals[batches], strict=True)):
                predictions = top(body(self.inputs.index_select(0, rows))).gather(1, asked)
                rate = settings.learning_rate * min(1, 2 - 2 * step / settings.steps)
                adam.minimise(loss(predictions, wanted).mean(), rate)
        self.features.standardise(self.inputs[:: max(1, len(self.inputs) // 4096)])


class _MeanRegression(_Regression):
    def _errors(self) -> Tensor:
        return torch.zeros_like(self.queries[:, :1])


def _perceptron(inputs: int, width: int) -> nn.Module:
    return Stack(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())

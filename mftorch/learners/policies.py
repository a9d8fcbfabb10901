"""Action probabilities from action values. An illegal action has the value minus infinity."""

from torch import Tensor


def epsilon_greedy(values: Tensor, epsilon: float) -> Tensor:
    """(N, A) probabilities: a uniform legal action with chance `epsilon`, and otherwise one of the best."""
    legal = values.isfinite().to(values)
    best = (values == values.amax(1, keepdim=True)).to(values)
    return epsilon * legal / legal.sum(1, keepdim=True) + (1 - epsilon) * best / best.sum(1, keepdim=True)

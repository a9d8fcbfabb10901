"""Whether cheap data contradicts the real samples so plainly that it is better left out than corrected."""

import numpy as np

_LEAST_ROWS, _LEAST_T = 12, 4.0


def contradictions(
    real: np.ndarray,
    inputs: np.ndarray,
    actions: np.ndarray,
    predicted: np.ndarray,
    noise: np.ndarray,
    variance: np.ndarray,
    coordinates: np.ndarray | None = None,
) -> np.ndarray:
    """(2,) whether its rewards, and whether its transitions, are reversed or are noise.

    Args:
        real: (N, B) the outcomes of the real steps; column 0 is the reward.
        inputs: (N, P) their standardised states.
        actions: (N,) the place of the action taken among the A.
        predicted: (N, A, B) the cheap data's mean outcome of every action in those states.
        noise: (B,) its noise variance.
        variance: (B,) the whole variance of its outcomes.
        coordinates: (N, K) of the actions taken, where they are not labels.
    """
    if len(real) < _LEAST_ROWS:
        return np.zeros(2, bool)
    taken = predicted[range(len(real)), actions]
    effect = taken - predicted.mean(1)
    plain = np.c_[np.ones(len(real)), inputs[:, : len(real) // 3]]
    agreement = _correlation(real - real.mean(0), taken - taken.mean(0))
    # What an action does is measured apart from the state, on which the choice of action depends.
    action_agreement = _correlation(_unexplained(real, plain), _unexplained(effect, plain))
    acts = effect.var(0) > 0.01 * np.maximum(taken.var(0), noise)
    backwards = acts & _surely_negative(action_agreement, len(real) - plain.shape[1])
    with_actions = np.c_[plain, actions[:, None] == np.unique(actions)[1:] if coordinates is None else coordinates]
    spare = max(len(real) - with_actions.shape[1], 1)
    real_noise = (_unexplained(real, with_actions) ** 2).sum(0) / spare
    noisy = (noise > 0.2 * variance) & (noise > 4 * real_noise) & (agreement < 0.7)
    signs = np.sign(real[:, 0]).mean() * np.sign(taken[:, 0]).mean()
    opposite = _surely_negative(agreement, len(real))[0] or (signs < -0.8 and agreement[0] < 0.3)
    moves = backwards[1:].sum() > acts[1:].sum() / 2 or noisy[1:].sum() > len(noisy[1:]) / 2
    return np.array([opposite or noisy[0], moves])


def _unexplained(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return values - columns @ np.linalg.lstsq(columns, values)[0]


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of centred columns; 0 where one is constant."""
    return (first * second).sum(0) / np.sqrt((first**2).sum(0) * (second**2).sum(0) + np.finfo(float).tiny)


def _surely_negative(correlation: np.ndarray, rows: int) -> np.ndarray:
    return (correlation < -0.5) & (correlation**2 * (rows + _LEAST_T**2) > _LEAST_T**2)

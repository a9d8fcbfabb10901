import numpy as np
import pytest
import torch
from scipy import stats

from mftorch.estimators import control_variates as cv
from mftorch.estimators.bootstrap import bootstrap_interquartile_mean, bootstrap_mean
from mftorch.estimators.returns import accumulate, advantages, lambda_returns, traces
from mftorch.estimators.weights import (
    Belief,
    count_weights,
    effective_sample_size,
    log_expected_weight,
    log_weight,
    sure_shift,
)


def belief(*values):
    return Belief(*np.array(values, float))


def test_expected_weight_by_hand():
    # 2 / (2 - 1) * N(1; 0, 3 + 1) / N(1; 1, 2 - 1) = 2 * exp(-1/8) / 2
    weight = np.exp(log_expected_weight(np.array(1.0), belief(0, 1, 3), belief(1, 1, 2)))
    assert weight == pytest.approx(np.exp(-1 / 8))


@pytest.mark.parametrize("value", [-0.5, 0.3, 1.2])
def test_expected_weight_against_sampling(value):
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(0.2, 0.3**0.5, 400_000), rng.normal(0.5, 0.1**0.5, 400_000)
    sampled = np.mean(stats.norm.pdf(value, ours, 0.8**0.5) / stats.norm.pdf(value, theirs, 1.0))
    weight = np.exp(log_weight(np.array(value), belief(0.2, 0.3, 0.8), belief(0.5, 0.1, 1.0)))
    assert weight == pytest.approx(sampled, rel=0.01)


def test_an_unsure_source_model_gives_the_ratio_of_predictive_densities():
    weight = np.exp(log_weight(np.array(1.0), belief(0, 1, 3), belief(1, 7, 2)))
    assert weight == pytest.approx(stats.norm.pdf(1, 0, 2) / stats.norm.pdf(1, 1, 3))


def test_log_weights_are_finite_at_any_scale():
    rng = np.random.default_rng(1)
    value, *means = rng.normal(size=(3, 5000)) * 10.0 ** rng.uniform(-6, 6, (3, 5000))
    spreads = 10.0 ** rng.uniform(-12, 12, (2, 2, 5000))
    assert np.isfinite(log_weight(value, *(Belief(m, *s) for m, s in zip(means, spreads, strict=True)))).all()


def test_shift_and_effective_size_by_hand():
    assert sure_shift(np.array([2.0, 2.0, 0.0]), np.array([0.0, 4.0, 0.0])).tolist() == [2, 1, 0]
    assert effective_sample_size(np.array([1.0, 3.0])) == pytest.approx(16 / 10)
    assert effective_sample_size(np.zeros(3)) == 0


def test_count_weights_give_the_source_the_targets_distribution():
    source, target = np.repeat([0, 1], [900, 100]), np.repeat([0, 1, 2], [100, 200, 100])
    weights, stand_in = count_weights(np.zeros(400, int), target, np.zeros(1000, int), source)
    mass = np.bincount(source, weights, 3) + np.bincount(target, stand_in)
    assert mass / 1000 == pytest.approx([0.25, 0.5, 0.25], abs=0.01)


@pytest.mark.parametrize("size", [1, 2, 37, 64])
def test_accumulate_against_a_loop(size):
    terms, carry = torch.tensor(np.random.default_rng(size).random((2, size)))
    expected = terms.clone()
    for t in reversed(range(size - 1)):
        expected[t] += carry[t] * expected[t + 1]
    torch.testing.assert_close(accumulate(terms, carry), expected)


def test_lambda_returns_by_hand():
    rewards, discounts, values, follow = torch.tensor([[1.0, 2.0], [0.9, 0.9], [10.0, 20.0], [0.5, 0.0]])
    returns = lambda_returns(rewards, discounts, values, follow, torch.zeros(2))
    assert returns.tolist() == pytest.approx([1 + 0.9 * (0.5 * 10 + 0.5 * 20), 2 + 0.9 * 20])


def test_off_policy_returns_have_the_target_policys_mean():
    values, policy, behaviour = torch.tensor([[[1.0, 5.0]], [[0.1, 0.9]], [[0.7, 0.3]]])
    average, lead = advantages(values, policy)
    trace = traces(policy, behaviour, 0.9)
    drift, mean = (behaviour * trace * lead).sum(), 0
    for action in range(2):
        columns = [[0, values[0, action]], [1, 0], [average[0], 0], [trace[0, action], 0], [drift, 0]]
        mean += behaviour[0, action] * lambda_returns(*torch.tensor(columns))[0]
    assert mean == pytest.approx(0.1 * 1 + 0.9 * 5)


@pytest.mark.parametrize("rho", [0.0, 0.5, 0.9, 0.99])
def test_control_variate_leaves_one_minus_rho_squared(rho):
    control, noise = np.random.default_rng(0).normal(size=(2, 40_000))
    values = 3 + rho * control + (1 - rho**2) ** 0.5 * noise
    alpha = cv.cross_fitted(values, control[:, None], np.arange(40_000) // 20)
    corrected = values - alpha[:, 0] * control
    assert cv.variance_ratio(corrected, values) == pytest.approx(1 - rho**2, rel=0.03)
    assert cv.correlation(values, control) == pytest.approx(rho, abs=0.015)
    assert corrected.mean() == pytest.approx(3, abs=0.02)


def test_trust_survives_noise_and_falls_under_biases_that_cancel_on_average():
    rng = np.random.default_rng(0)

    def trust(size, bias):
        points = rng.normal(size=(size, 1))
        errors = rng.normal(size=size) + bias * np.sign(points[:, 0])
        return cv.trust(cv.squared_bias_mass(errors, points, np.zeros(size, int)), errors.var())

    assert np.mean([trust(2000, 0) for _ in range(10)]) > 0.7
    assert trust(200, 0.5) > trust(8000, 0.5) < 0.02


@pytest.mark.parametrize(
    "truth", [stats.norm(), stats.expon(), stats.t(3), stats.bernoulli(0.7)], ids=["normal", "skewed", "heavy", "ties"]
)
def test_intervals_of_the_mean_cover_the_truth(truth):
    samples = truth.rvs(size=(600, 20), random_state=0)
    covered = np.mean([low <= truth.mean() <= high for _, low, high in map(bootstrap_mean, samples)])
    assert 0.93 <= covered <= 0.99


@pytest.mark.parametrize("truth", [stats.norm(), stats.expon()], ids=["normal", "skewed"])
def test_intervals_of_the_interquartile_mean_cover_the_truth(truth):
    middle = truth.expect(lb=truth.ppf(0.25), ub=truth.ppf(0.75), conditional=True)
    intervals = map(bootstrap_interquartile_mean, truth.rvs(size=(500, 20), random_state=0))
    assert 0.93 <= np.mean([low <= middle <= high for _, low, high in intervals]) <= 0.99

import subprocess
import sys
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from linear_operator.utils.errors import NotPSDError
from worlds import Line, logs, quick

import mftorch
from mftorch.models import gp, gp_posterior, source_models
from mftorch.models.gp import GaussianProcess


def wave(count, noise, rng):
    inputs = rng.normal(size=(count, 2))
    return inputs, (np.sin(2 * inputs[:, 0]) * inputs[:, 1] + noise * rng.normal(size=count))[:, None]


def by_gpytorch(model, inputs, outputs, points):
    """The posterior by GPyTorch's own exact prediction, with the model's hyper-parameters."""
    (fitted,), squared = model.posteriors, model.scale[0] ** 2

    class Plain(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    plain = Plain(torch.tensor(inputs), torch.tensor(outputs[:, 0]), likelihood)
    plain.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=2))
    plain.double().requires_grad_(False)
    plain.kernel.base_kernel.lengthscale = 5**0.5 / fitted.smooth.double()
    plain.kernel.outputscale, likelihood.noise = fitted.amplitude.double() * squared, torch.tensor(model.noise)
    with gpytorch.settings.max_cholesky_size(10_000):
        posterior = plain.eval()(torch.tensor(points))
        return posterior.mean.numpy()[:, None], posterior.variance.numpy()[:, None]


def test_the_exact_posterior_matches_gpytorchs():
    rng = np.random.default_rng(0)
    (inputs, outputs), points = wave(500, 0.01, rng), rng.normal(size=(300, 2))
    model = GaussianProcess(inputs, outputs, rng)
    assert model.noise[0] == pytest.approx(1e-4, rel=0.5)
    for ours, theirs in zip(model.predict(points), by_gpytorch(model, inputs, outputs, points), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)


def test_the_sparse_posterior_is_close_to_the_exact_one_and_knows_its_error():
    rng = np.random.default_rng(0)
    (inputs, outputs), (points, held) = wave(2000, 0.2, rng), wave(1000, 0.2, rng)
    model = GaussianProcess(inputs, outputs, rng)
    (mean, variance), (true_mean, true_variance) = model.predict(points), by_gpytorch(model, inputs, outputs, points)
    assert np.abs(mean - true_mean).mean() < 0.05 * 0.2
    assert np.median(variance / true_variance) == pytest.approx(1, abs=0.2)
    assert model.error[0] == pytest.approx(np.mean((mean - held) ** 2), rel=0.2)


def test_the_kernel_and_its_gradients_are_gpytorchs():
    x, slopes = torch.tensor(np.random.default_rng(0).normal(size=(2, 30, 30))).split(1)
    results = []
    for kind in (gp._Matern, gpytorch.kernels.MaternKernel):
        kernel = kind(ard_num_dims=3).double()
        covariance = kernel(x[0, :, :3]).to_dense()
        results.append((covariance, *torch.autograd.grad(covariance, kernel.raw_lengthscale, slopes[0])))
    torch.testing.assert_close(*results)


def test_features_far_larger_than_the_outputs_do_not_break_the_fit():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(150, 2))
    outputs, features = 1e-8 * rng.normal(size=(150, 1)), inputs[:, :1, None]
    model = GaussianProcess(inputs, outputs, rng, features=features, feature_variances=np.array([0.1]))
    assert np.abs(model.mean(inputs, features)).max() < 3e-8


def test_a_failed_fit_is_tried_again_with_more_noise_and_then_named(monkeypatch):
    rng, tune = np.random.default_rng(0), gp._tune
    needed = 1e-3

    def fragile(model, start, least_noise):
        if least_noise < needed:
            raise NotPSDError("not positive definite")
        return tune(model, start, least_noise)

    monkeypatch.setattr(gp, "_tune", fragile)
    assert GaussianProcess(*wave(50, 0.1, rng), rng).noise[0] > 0
    needed = 1
    with pytest.raises(mftorch.NumericalError, match="not positive definite"):
        GaussianProcess(*wave(50, 0.1, rng), rng)


def weights_of(target, source):
    learner = quick(mftorch.IWFQI, mftorch.Task(target=target, sources={"s": source}, gamma=0.5), fill=0).fit()
    return learner.metrics["weights/reward/s"], learner.metrics["weights/transition/s"]


def awkward(kind, seed):
    rng = np.random.default_rng(seed)
    x = np.tile(np.linspace(-1, 1, 10), 70) if kind == "repeated" else rng.uniform(-1, 1, 700)
    actions = rng.integers(2, size=700)
    states = np.c_[x, np.full(700, 3.3) if kind == "constant column" else np.cos(5 * x)]
    moved = np.c_[np.sin(x) + 0.1 * actions + (kind == "noisy") * 0.1 * rng.normal(size=700), states[:, 1]]
    rewards = np.ones(700) if kind == "constant reward" else x**2 + (kind == "noisy") * 0.1 * rng.normal(size=700)
    return mftorch.Transitions(states, actions, rewards, moved, np.zeros(700))


@pytest.mark.parametrize("kind", ["repeated", "constant reward", "constant column", "noise-free", "noisy"])
def test_an_identical_source_keeps_weights_near_one(kind):
    for weights in weights_of(awkward(kind, 0), awkward(kind, 1)):
        assert np.isfinite(weights).all() and weights.min() >= 0
        assert weights.sum() ** 2 / (weights**2).sum() > 0.8 * len(weights)
        assert np.median(weights) == pytest.approx(1, abs=0.2)


@pytest.mark.filterwarnings("ignore:The rewards of s")
def test_rewards_and_transitions_are_weighed_apart():
    task = mftorch.Task(target=logs(Line(), 200), sources={"s": logs(Line(pay=-1), 200, 1)}, gamma=0.5)
    metrics = quick(mftorch.IWFQI, task, fill=0, correct=False).fit().metrics
    assert np.median(metrics["weights/reward/s"]) < 0.01
    assert np.median(metrics["weights/transition/s"]) == pytest.approx(1, abs=0.2)


def test_results_do_not_depend_on_the_chunk_sizes(monkeypatch):
    target, source, rng = logs(Line(), 100), logs(Line(push=0.25), 1200, 1), np.random.default_rng(0)
    monkeypatch.setattr(source_models, "_MOST_SEARCHED", 0)
    usual = weights_of(target, source)
    monkeypatch.setattr(source_models, "_PART_ROWS", 500)
    np.testing.assert_allclose(weights_of(target, source), usual, rtol=1e-4)
    inputs, outputs = wave(1200, 0.1, rng)
    usual = GaussianProcess(inputs, outputs, np.random.default_rng(0)).predict(inputs)
    monkeypatch.setattr(gp_posterior, "CHUNK_ROWS", 777)
    chunked = GaussianProcess(inputs, outputs, np.random.default_rng(0)).predict(inputs)
    np.testing.assert_allclose(chunked, usual, atol=1e-3)


MEMORY = """
import resource, numpy as np, mftorch

def weigh(rows):
    def logs(count):
        x = np.random.default_rng(count).normal(size=(count, 3))
        return mftorch.Transitions(x[:, :2], x[:, 2] > 0, np.sin(x[:, 0]), 0.9 * x[:, :2], np.zeros(count))

    learner = mftorch.IWFQI(mftorch.Task(target=logs(100), sources=[logs(rows)]))
    learner.prepare()
    models = learner.transfer.models()
    heard = models.screen(learner.target)
    model = models.target_model(learner.target, heard, np.random.default_rng(0))
    part = learner.transfer.transfer(learner.target, models.sources[0], model, heard[0])
    assert part.weights.shape == (rows, 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

small = weigh(30)
print(weigh(50_000) - small)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_weights_of_50000_rows_need_under_200_mb():
    result = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert float(result.stdout or "nan") < 200, result.stderr

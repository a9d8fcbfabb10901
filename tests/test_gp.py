import copy
import subprocess
import sys
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from gpytorch.means import LinearMean
from linear_operator.utils.errors import NotPSDError
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from worlds import Line, logs, quick, slippery

import mftorch
from mftorch.cli import config
from mftorch.cli.saved import learner_of, save_config
from mftorch.data.cache import Cache
from mftorch.models.gps import inducing, source_models
from mftorch.models.gps import regression as gp
from mftorch.models.gps.prior import Prior
from mftorch.models.gps.regression import GaussianProcess


def wave(count, noise, rng):
    inputs = rng.normal(size=(count, 2))
    return inputs, (np.sin(2 * inputs[:, 0]) * inputs[:, 1] + noise * rng.normal(size=count))[:, None]


def matern(model, first, second):
    """The default kernel, by its formula."""
    kernel = model.covar_module.kernel
    gaps = (first[:, None, :2] - second[:, :2]) / kernel.base_kernel.lengthscale.detach().numpy()
    distance = np.sqrt(5 * (gaps**2).sum(-1))
    return kernel.outputscale.item() * (1 + distance + distance**2 / 3) * np.exp(-distance)


def test_the_exact_posterior_and_its_errors_follow_the_formulas(monkeypatch):
    monkeypatch.setattr(gp, "EXACT_ROWS", 900)  # beyond 800, GPyTorch would solve by iteration
    rng = np.random.default_rng(0)
    (inputs, outputs), points = wave(900, 0.05, rng), rng.normal(size=(600, 2))
    slopes, extra = rng.normal(size=(1500, 1)), rng.uniform(0, 1e-3, (900, 1))
    outputs = outputs + slopes[:900] + extra**0.5 * rng.normal(size=(900, 1))
    fitted = GaussianProcess(inputs, outputs, rng, "cpu", slopes[:900, None], np.ones(1), extra)
    assert fitted.noise[0] == pytest.approx(0.05**2, rel=0.5)
    model, every = fitted.models[0], np.r_[inputs, points]
    prior = (
        fitted.scale**2 * matern(model, every, every) + model.covar_module.linear.variance.item() * slopes * slopes.T
    )
    inverse, cross = np.linalg.inv(prior[:900, :900] + np.diag(fitted.noise + extra[:, 0])), prior[900:, :900]
    mean, variance = fitted.predict(points, slopes[900:, None])
    np.testing.assert_allclose(mean, cross @ inverse @ outputs, atol=1e-7)
    np.testing.assert_allclose(variance[:, 0], prior.diagonal()[900:] - (cross @ inverse * cross).sum(1), rtol=1e-4)
    assert fitted.error[0] == pytest.approx(np.mean((inverse @ outputs[:, 0] / inverse.diagonal()) ** 2))
    assert gpytorch.settings.max_cholesky_size.value() == 800


def test_the_hyper_parameters_maximise_the_marginal_likelihood_times_the_priors():
    rng = np.random.default_rng(0)
    inputs, outputs = wave(100, 0.1, rng)
    fitted = GaussianProcess(inputs, outputs, rng)
    kernel = ConstantKernel() * Matern([1, 1], nu=2.5) + WhiteKernel()
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(inputs, outputs / fitted.scale)
    centre, spread = np.log([1, 2**0.5, 2**0.5, 0.02]), np.array([2, 1.5, 1.5, 4])

    def cost(logs):
        return (((logs - centre) / spread) ** 2).sum() / 2 - peer.log_marginal_likelihood(logs)

    ours = fitted.models[0].covar_module.kernel
    found = [ours.outputscale.item(), *ours.base_kernel.lengthscale.tolist()[0], *fitted.noise / fitted.scale**2]
    assert cost(np.log(found)) < minimize(cost, centre).fun + 0.5 < cost(centre) - 5


def test_the_sparse_posterior_is_titsias_and_knows_its_error():
    rng = np.random.default_rng(0)
    (inputs, outputs), (points, held) = wave(2000, 0.2, rng), wave(1000, 0.2, rng)
    fitted = GaussianProcess(inputs, outputs, rng)
    model, (mean, variance) = fitted.models[0], fitted.predict(points)
    basis, amplitude = model.train_inputs[0].numpy(), model.covar_module.kernel.outputscale.item()
    root = np.linalg.cholesky(matern(model, basis, basis))
    seen, asked = (np.linalg.solve(root, matern(model, basis, rows)).T for rows in (inputs, points))
    missed = amplitude - (seen**2).sum(1).mean()
    noise = model.likelihood.noise.item() + missed
    assert len(basis) <= 400 and missed < 0.03 * noise
    posterior = np.linalg.inv(np.eye(len(basis)) + seen.T @ seen / noise)
    np.testing.assert_allclose(mean, asked @ posterior @ seen.T @ outputs / noise, atol=1e-4)
    expected = amplitude - (asked**2).sum(1) + (asked @ posterior * asked).sum(1)
    np.testing.assert_allclose(variance[:, 0], expected * fitted.scale**2, rtol=1e-3)
    assert fitted.error[0] == pytest.approx(np.mean((mean - held) ** 2), rel=0.2)


def test_predictions_are_those_of_calling_the_gpytorch_model_and_of_a_copy():
    rng = np.random.default_rng(0)
    fitted, points = GaussianProcess(*wave(40, 0.1, rng), rng), rng.normal(size=(20, 2))
    with torch.no_grad():
        posterior = fitted.models[0](torch.tensor(points))
    expected = posterior.mean.numpy() * fitted.scale, posterior.variance.numpy() * fitted.scale**2
    for model in (fitted, copy.deepcopy(fitted)):
        np.testing.assert_allclose(np.squeeze(model.predict(points)), expected, rtol=1e-7)


def test_a_cached_fit_is_not_made_again(tmp_path, monkeypatch):
    inputs, outputs = wave(600, 0.1, np.random.default_rng(0))
    first = GaussianProcess(inputs, outputs, np.random.default_rng(0), cache=Cache(tmp_path))
    monkeypatch.delattr(gp.Model, "_tune")
    second = GaussianProcess(inputs, outputs, np.random.default_rng(0), cache=Cache(tmp_path))
    np.testing.assert_array_equal(first.predict(inputs), second.predict(inputs))
    assert (first.noise, first.error) == (second.noise, second.error)


@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("prior", [Prior(LinearKernel()), Prior(lambda: RBFKernel(), LinearMean)])
def test_a_linear_kernel_or_mean_extrapolates(prior, rows, monkeypatch):
    monkeypatch.setattr(gp, "TUNING_ROWS", 60)
    rng, state = np.random.default_rng(0), torch.get_rng_state()
    inputs, far = rng.normal(size=(rows, 2)), np.array([[300.0, -200.0]])
    outputs = inputs @ [[2.0], [1.0]] + 0.01 * rng.normal(size=(rows, 1))
    assert GaussianProcess(inputs, outputs, rng, prior=prior).mean(far) == pytest.approx(400, rel=0.15)
    assert GaussianProcess(inputs[:40], outputs[:40], rng).mean(far) < 200
    assert torch.equal(state, torch.get_rng_state())


def test_a_kernel_keeps_its_constraints_its_fixed_parameters_and_its_columns():
    rng = np.random.default_rng(0)
    kernel = ScaleKernel(RBFKernel(active_dims=[0], lengthscale_constraint=GreaterThan(3, None, initial_value=4)))
    kernel.raw_outputscale.requires_grad_(False)
    inputs = rng.normal(size=(40, 2))
    fitted = GaussianProcess(inputs, np.sin(1.5 * inputs[:, :1]), rng, prior=Prior(kernel))
    learned = fitted.models[0].covar_module.kernel
    assert (learned.base_kernel.lengthscale.item(), learned.raw_outputscale.item()) == (3, 0)
    assert kernel.base_kernel.lengthscale.item() == 4
    np.testing.assert_allclose(fitted.mean(inputs * [1, 9]), fitted.mean(inputs))


def line_task():
    return mftorch.Task(high=Line(push=0.1), low=Line(push=0.2), sources=[logs(Line(), 40)], gamma=0.5)


@pytest.mark.parametrize("kind", [mftorch.IWFQI, mftorch.MFMC])
def test_a_learner_fits_its_kernel_and_needs_it_again_to_go_on(kind, tmp_path, monkeypatch):
    kernels, fit = [], gp.Model.fit
    monkeypatch.setattr(gp.Model, "fit", lambda model, *rows: kernels.append(model.covar_module) or fit(model, *rows))
    learner = quick(kind, line_task(), covar_module=LinearKernel, low_steps=200, iterations=3).learn(episodes=2)
    assert {type(one.kernel) for one in kernels} == {LinearKernel}
    assert {one.inputs for one in kernels} == {3}  # the position, and two actions
    assert any(one.linear is not None for one in kernels)  # the target's model, or the discrepancy's
    learner.save(path := tmp_path / "saved.pt")
    np.testing.assert_array_equal(mftorch.load(path).q_values([0.3]), learner.q_values([0.3]))
    with pytest.raises(mftorch.InputError, match="pass covar_module= again"):
        mftorch.load(path, line_task())
    loaded = mftorch.load(path, line_task(), covar_module=LinearKernel)
    np.testing.assert_array_equal(loaded.fit().q_values([0.3]), learner.fit().q_values([0.3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covar_module": "rbf"}, "covar_module must be a GPyTorch Kernel or make one, not a str"),
        ({"mean_module": RBFKernel}, "mean_module must be a GPyTorch Mean"),
        ({"covar_module": RBFKernel(ard_num_dims=5)}, r"covar_module must work on \(N, 3\) inputs"),
        ({"covar_module": RBFKernel(batch_shape=torch.Size([2]))}, "no batch shape"),
        ({"covar_module": ScaleKernel}, "covar_module must work on"),
        ({"mean_module": LinearMean(2)}, "mean_module must work on"),
    ],
)
def test_a_bad_module_is_refused_before_a_real_step(options, message):
    learner = quick(mftorch.MFMC, line_task(), **options)
    with pytest.raises(mftorch.InputError, match=message):
        learner.learn(episodes=1)
    assert learner.ledger.high_steps == 0


def test_a_kernel_that_nothing_would_use_is_refused():
    with pytest.raises(mftorch.InputError, match="MC takes no covar_module"):
        mftorch.MC(line_task(), covar_module=RBFKernel)
    with pytest.raises(mftorch.InputError, match="discrete states are counted"):
        mftorch.MFMC(mftorch.Task(high=slippery(0.9), low=slippery(0.7)), covar_module=RBFKernel).learn(episodes=1)


def test_a_config_makes_a_kernel_and_a_saved_one_must_name_it_again(tmp_path):
    kernel = "{_target_:gpytorch.kernels.ScaleKernel,base_kernel:{_target_:gpytorch.kernels.MaternKernel,nu:1.5}}"
    own = [f"learner.covar_module={kernel}", "learner.mean_module=gpytorch.means.LinearMean"]
    save_config(config.Line(["env=puddle", "learner=mfmc", *own]).compose(), tmp_path)
    with pytest.raises(mftorch.InputError, match="name it again"):
        learner_of(tmp_path, [])
    prior = learner_of(tmp_path, own)[0].prior
    assert prior.kernel(3).base_kernel.nu == 1.5 and prior.mean(3).weights.shape == (3, 1)
    assert prior.kernel(3).base_kernel is not prior.kernel(3).base_kernel


def test_features_far_larger_than_the_outputs_do_not_break_the_fit():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(150, 2))
    outputs, features = 1e-8 * rng.normal(size=(150, 1)), inputs[:, :1, None]
    model = GaussianProcess(inputs, outputs, rng, features=features, feature_variances=np.array([0.1]))
    assert np.abs(model.mean(inputs, features)).max() < 3e-8


def test_a_failed_fit_is_tried_again_with_more_noise_and_then_named(monkeypatch):
    rng, tune = np.random.default_rng(0), gp.Model._tune
    needed = 1e-3

    def fragile(model, x, y, extra, least_noise):
        if least_noise < needed:
            raise NotPSDError("not positive definite")
        return tune(model, x, y, extra, least_noise)

    monkeypatch.setattr(gp.Model, "_tune", fragile)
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
    monkeypatch.setattr(gp, "_CHUNK_ENTRIES", 9999)
    for module in (gp, inducing):
        monkeypatch.setattr(module, "CHUNK_ROWS", 777)
    chunked = GaussianProcess(inputs, outputs, np.random.default_rng(0)).predict(inputs)
    np.testing.assert_allclose(chunked, usual, atol=1e-3)


MEMORY = """
import numpy as np, mftorch
from mftorch.transfer.pooling import Pooling

def weigh(rows):
    def logs(count):
        x = np.random.default_rng(count).normal(size=(count, 3))
        return mftorch.Transitions(x[:, :2], x[:, 2] > 0, np.sin(x[:, 0]), 0.9 * x[:, :2], np.zeros(count))

    learner = mftorch.IWFQI(mftorch.Task(target=logs(100), sources=[logs(rows)]))
    learner.prepare()
    models = learner.transfer.models()
    passed, source = models.screen(learner.target), models.sources[0]
    model = models.target_model(learner.target, passed, np.random.default_rng(0))
    pooling = Pooling(learner.target, model, models.termination, learner.domain, learner.settings)
    part = pooling.weighed(source, map(pooling.corrected, source.parts()), learner.weights, passed[0])
    assert part.weights.shape == (rows, 2)
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024  # ru_maxrss is inherited

small = weigh(30)
print(weigh(50_000) - small)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_weights_of_50000_rows_need_under_200_mb():
    result = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert float(result.stdout or "nan") < 200, result.stderr

import json
import math
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from scipy.stats import norm
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor

import mftorch
from mftorch import RBT, SDT, InputError, MftorchWarning, PaperFQI, PaperIWFQI, Task, Transitions, Trees
from mftorch.cli import reproduce
from mftorch.cli.config import compose
from mftorch.cli.main import main
from mftorch.data.samples import Samples
from mftorch.envs import Dam, PuddleWorld, iwfqi_paper_task
from mftorch.estimators.relevance import Steps, compliance, relevance
from mftorch.estimators.weights import effective_sample_size
from mftorch.models.q.forest import Forest, Nodes
from mftorch.papers import published
from mftorch.papers.figures import FIGURES
from mftorch.papers.gp import paper_kernels, predict, predict_own
from mftorch.solvers.fitted import FittedQ

FEW = {"trees": 5}


def scattered(env, count, seed, low, high):
    """Single steps of `env` from uniform states, with uniform actions."""
    rng, values = np.random.default_rng(seed), Task(env).actions.values
    states, actions = rng.uniform(low, high, (count, 2)), rng.choice(values, count)
    next_states, rewards, ended = env.transition(states, actions, rng)
    return Transitions(states, actions, rewards, next_states, ended)


def bandit(count, seed, best, step=0.0):
    """One-step episodes in which the action `best` pays 1."""
    rng = np.random.default_rng(seed)
    states, actions = rng.random((count, 1)), rng.integers(2, size=count)
    return Transitions(states, actions, (actions == best) * 1.0, states + step, np.ones(count))


def test_a_forest_predicts_what_scikit_learn_does():
    rng, levels = np.random.default_rng(0), np.float32([0, 3, 5, 20])
    inputs, points = np.c_[rng.random((300, 2)), rng.choice(levels, 300)], rng.random((50, 2), np.float32)
    model = ExtraTreesRegressor(7, random_state=0).fit(inputs, inputs[:, 0] * inputs[:, 2] + rng.random(300))
    forest = Forest.of([Nodes.of(tree) for tree in model.estimators_]).checked(2)
    expected = np.stack([model.predict(np.c_[points, np.full(50, level)]) for level in levels], 1)
    assert forest(points, levels) == pytest.approx(expected)
    forest.nodes.right[0] = 10**6
    with pytest.raises(InputError, match="damaged"):
        forest.checked(2)


@pytest.mark.parametrize(("min_variance", "expected"), [(0.0, 5), (1e-7, 1)])
def test_a_negligible_sample_has_a_leaf_of_its_own_unless_min_variance_is_set(min_variance, expected):
    inputs = np.float32([[0], [1]])
    model = ExtraTreesRegressor(1, random_state=0).fit(inputs, [1.0, 5.0], [1, 1e-10])
    forest = Forest.of([Nodes.of(model.estimators_[0], min_variance)]).checked(1)
    assert forest(inputs, np.float32([0]))[:, 0] == pytest.approx([1, expected])


@pytest.mark.parametrize("inputs", [None, [5, -1]])
def test_iteration_with_trees_gives_the_values_of_a_chain(inputs, tmp_path):
    # Action 1 moves right and action 0 stays. Each step costs 1, and the level is too high for float32.
    states, actions = np.repeat([0.0, 1.0, 2.0], 2)[:, None], np.tile([0, 1], 3)
    logs = Transitions(1e8 + states, actions, -np.ones(6), 1e8 + states + actions[:, None], [0, 0, 0, 0, 0, 1])
    PaperFQI(Task(target=logs, gamma=0.5), Trees(**FEW, action_inputs=inputs), iterations=4).fit().save(tmp_path / "q")
    values = mftorch.load(tmp_path / "q").q_values(1e8 + states[::2])
    assert values.tolist() == [[-1.875, -1.75], [-1.75, -1.5], [-1.5, -1]]


def test_trees_obey_weights():
    learner = PaperFQI(Task(target=Transitions([[0.5]] * 2, [0, 0], [0.0, 4.0], [[0.5]] * 2, [1, 1])), Trees(**FEW))
    design = FittedQ(learner, learner.domain, 0).design(learner.target, np.array([3.0, 1.0]), np.random.default_rng(0))
    assert learner.q.regression(design).fit(torch.tensor([0.0, 4.0])).tolist() == [[1], [1]]


def test_the_shortcuts_for_large_sources_agree_with_a_full_gaussian_process():
    logs, rng = scattered(Dam(), 500, 0, (50, 1), (500, 360)), np.random.default_rng(0)
    inputs, kernels = np.c_[logs.observations, logs.actions], paper_kernels("dam", 2)
    for kernel, outputs, noise in zip(
        kernels.values(), (logs.rewards, logs.next_observations[:, 0]), (0, 2), strict=True
    ):
        mean, spread = GaussianProcessRegressor(kernel, optimizer=None).fit(inputs, outputs).predict(inputs, True)
        for ours in (predict_own(kernel, inputs, outputs, rng), predict(kernel, inputs, outputs, inputs, rng)):
            assert ours[0] == pytest.approx(mean, abs=0.01)
            assert np.sqrt(ours[1]) == pytest.approx(spread - noise, abs=1e-3)


def test_estimated_weights_follow_the_papers_formula():
    bounds = (100, 1), (300, 100)
    target, source = scattered(Dam(), 80, 0, *bounds), scattered(Dam(offset=9, flood_weight=0.35), 120, 1, *bounds)
    task = Task(Dam(), sources=[source], target=target)
    learner = PaperIWFQI(task, Trees(**FEW), kernels="dam", reward_noise=0.25, state_noise=4.0, max_weight=5.0)
    learner.prepare()
    weights = learner.weights(task.sources["source_1"], np.random.default_rng(0))
    for column, (noise, white) in enumerate([(0.25, 0), (4, 2)]):
        beliefs = []
        for logs in (target, source):
            values = np.c_[logs.rewards, logs.next_observations][:, column]
            model = GaussianProcessRegressor(paper_kernels("dam", 2)[column], optimizer=None)
            model.fit(np.c_[logs.observations, logs.actions], values)
            mean, spread = model.predict(np.c_[source.observations, source.actions], True)
            beliefs.append((mean, (spread - white) ** 2))
        (m0, s0), (mj, sj) = beliefs
        ratio = norm.pdf(values, m0, np.sqrt(noise + s0)) / norm.pdf(values, mj, np.sqrt(noise - sj))
        assert weights[:, column] == pytest.approx((noise / (noise - sj) * ratio).clip(max=5), rel=0.01, abs=1e-9)


def test_ideal_weights_are_the_true_density_ratios():
    high, other = PuddleWorld(), PuddleWorld(puddles=[(1, 4, 0.75)], drift=0.1)
    logs = scattered(other, 100, 0, 2, 4)
    task = Task(high, other, [logs])
    learner = PaperIWFQI(task, Trees(**FEW), ideal=True, reward_noise=0.01, state_noise=0.04)
    learner.prepare()
    densities = []
    for env in (high, other):
        depth, move = env.depth(logs.observations), np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[logs.actions]
        mean = logs.observations + move / (1 + 5 * depth[:, None]) + (env.drift, 0)
        moves = norm.pdf(logs.next_observations, mean, 0.2).prod(1)
        densities.append(np.c_[norm.pdf(logs.rewards, -1 - 100 * depth, 0.1), moves])
    assert learner.weights(task.sources["source_1"], None) == pytest.approx(densities[0] / densities[1])
    with pytest.raises(InputError, match="true models"):
        PaperIWFQI(Task(high, sources=[logs]), Trees(), ideal=True).learn(1)


@pytest.mark.parametrize("order", [1, -1])
def test_ideal_weights_give_each_source_its_own_model(order):
    worlds = {"same": PuddleWorld(), "dry": PuddleWorld(puddles=[])}
    worlds = dict(list(worlds.items())[::order])
    sources = {name: scattered(world, 50, 0, (0.5, 3.5), (1.5, 4.5)) for name, world in worlds.items()}
    task = Task(PuddleWorld(), list(worlds.values()), sources)
    learner = PaperIWFQI(task, Trees(**FEW), ideal=True, reward_noise=0.01, state_noise=0.04)
    learner.prepare()
    weights = np.split(learner.weights(Samples.join(list(learner.sources.values())), None), 2)
    weights = dict(zip(learner.sources, weights, strict=True))
    assert (weights["same"] == 1).all() and (weights["dry"][:, 0] == 0).all()


# The mean weights and the effective sample size of the rewards that the authors' result files record, in a first
# round with that many target samples. On the dam their transition weights hold a random draw, so they cannot be met.
@pytest.mark.parametrize(
    ("problem", "target_samples", "reward_mean", "reward_size", "transition_mean"),
    [
        ("puddle_shared", 500, 0.637287, 719.376, 1.0),
        ("puddle", 500, 0.624099, 444.722, 0.942004),
        ("acrobot", 1000, 0.471713, 4442.32, 0.949994),
        ("dam", 360, 0.330288, 22765.3, None),
    ],
)
def test_ideal_weights_are_those_that_the_authors_recorded(
    public_data, problem, target_samples, reward_mean, reward_size, transition_mean
):
    paper = compose([f"experiment=iwfqi_{problem}"]).paper
    noise = {"reward_noise": paper.ideal_reward_noise, "state_noise": paper.ideal_state_noise}
    task = iwfqi_paper_task(problem, public_data / "iwfqi-sources")
    learner = PaperIWFQI(task, Trees(), ideal=True, kernels=paper.kernels, **noise)
    learner.prepare()
    weights = learner.weights(Samples.join(list(learner.sources.values())), None)
    rewards, transitions = np.r_[np.ones((target_samples, 2)), weights].T
    # Their puddles have a covariance of 1e-5 between x and y, which shows in the fourth digit.
    assert (rewards.mean(), effective_sample_size(rewards)) == pytest.approx((reward_mean, reward_size), rel=1e-3)
    assert transition_mean is None or transitions.mean() == pytest.approx(transition_mean, rel=1e-3)


def test_compliance_and_relevance_agree_with_loops_over_pairs():
    rng = np.random.default_rng(0)
    target, source = (Steps(rng.random((n, 3)), rng.random((n, 2)), rng.random((n, 1))) for n in (9, 7))

    def under(steps, others):
        for own in zip(*steps, strict=True):
            gaps = np.array([[math.dist(a, b) for a, b in zip(own, o, strict=True)] for o in zip(*others, strict=True)])
            near, moved, paid = np.exp(-(gaps.T**2) / 0.5)
            near, held, distances = near / near.sum(), 0, []
            for weight, distance in sorted(zip(near, gaps[:, 0], strict=True)):
                distances += [distance] if (held := held + weight) <= 0.8 else []
            yield np.mean(near * moved) * np.mean(near * paid), np.mean(distances)

    assert compliance(target, source, 0.5) == pytest.approx(np.mean([value for value, _ in under(target, source)]))
    values, distances = np.array(list(under(source, target))).T
    expected = np.exp(-(((values / values.sum() - 1) / distances) ** 2))
    assert relevance(source, target, 0.5, 0.8) == pytest.approx(expected)


def test_relevance_never_holds_all_pairs_at_once():
    rng = np.random.default_rng(0)
    target, source = (Steps(500 * rng.random((n, 3)), rng.random((n, 2)), rng.random((n, 1))) for n in (720, 10_800))
    tracemalloc.start()
    try:
        scores = relevance(source, target, 0.1, 0.8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 720 * 10_800 * 8 / 2 and (scores > 0.99).all()


@pytest.mark.parametrize("kind", [RBT, SDT, PaperIWFQI])
def test_a_source_with_reversed_rewards_does_not_mislead(kind, tmp_path):
    task = Task(target=bandit(20, 0, 1), sources={"like": bandit(60, 1, 1), "unlike": bandit(200, 2, 0)})
    # Weights act within a leaf, so a leaf must hold more than one sample.
    learner = kind(task, Trees(**FEW, min_leaf=15), iterations=2).fit()
    learner.save(tmp_path / "policy.pt")
    assert mftorch.load(tmp_path / "policy.pt").q_values([[0.3], [0.7]]) == pytest.approx(np.eye(2)[[1, 1]], abs=0.1)
    with pytest.warns(MftorchWarning, match="plain FQI"):
        assert kind(Task(target=bandit(20, 0, 1)), Trees(**FEW), iterations=1).fit().predict([0.5]) == 1


def test_sdt_takes_the_sources_transitions_and_the_targets_rewards():
    # The target shows what each state pays. Only the source shows that action 1 leads from 0 to 1.
    target = Transitions([[0.0], [1.0]], [0, 0], [0.0, 8.0], [[0.0], [1.0]], [1, 1])
    source = Transitions([[0.0]], [1], [-99.0], [[1.0]], [0])
    line = {"observation_space": spaces.Box(0, 1, (1,), np.float64), "action_space": spaces.Discrete(2)}
    learner = SDT(Task(target=target, sources=[source], gamma=0.5, **line), Trees(**FEW), iterations=3).fit()
    assert learner.q_values([0.0]).tolist() == [0, 4]


def test_the_paper_tasks_read_the_authors_samples(public_data):
    task = iwfqi_paper_task("acrobot_rotate", public_data / "iwfqi-sources")
    assert {name: len(samples) for name, samples in task.sources.items()} == {"acrobot_2": 5000}
    source = task.sources["acrobot_2"]
    again = task.simulators[0].sample(source.states, source.actions, np.random.default_rng(0))
    assert again.rewards == pytest.approx(source.rewards, abs=1e-5)


def test_the_published_points_are_those_of_the_public_tables(public_data):
    table = pd.read_csv(public_data / "published_iwfqi.csv", index_col=[0, 1, 2]).sort_index()
    for name, curves in published.IWFQI.items():
        for method, points in curves.items():
            rows = table.loc[name.replace("rotate", "rotate_only"), method].loc[list(points)]
            assert list(points.values()) == list(zip(rows.mean_return, rows.standard_error, strict=True))
    table = pd.read_csv(public_data / "published_mfmcrl.csv")
    ends = [points[10_000].mean for curves in published.MFMCRL.values() for points in curves.values()]
    assert ends == table.at_10000.tolist()


@pytest.mark.parametrize("name", FIGURES)
def test_each_preset_lasts_as_long_as_its_published_curve(name):
    curve = list(FIGURES[name].curves.values())[-1]
    config = compose(list(curve.overrides))
    assert config.budget.episodes == max(curve.published)
    if curve.name == "iwfqi_ideal":
        assert config.learner.ideal and config.learner.reward_noise == config.paper.ideal_reward_noise


def test_reproduce_writes_the_figure_and_a_true_table(tmp_path, capsys):
    small = ["env.states=30", "--seeds", "2", "--rounds", "20", "--curves", "mcrl,plus3_m10", "--jobs", "1", "--quiet"]
    reproduce.main(["synthetic", *small, "--out", str(tmp_path)])
    assert "Changed from the paper's set-up: env.states=30" in capsys.readouterr().out
    finals = []
    for seed in range(2):
        learner = mftorch.MFMCRL(
            mftorch.envs.synthetic_task(30, snr_db=3, seed=seed), seed=seed, rollout_policy="fixed"
        )
        finals += [learner.learn(episodes).evaluate(200).mean() for episodes in (900, 50, 50)]
    row = pd.read_csv(tmp_path / "comparison.csv", index_col=[0, 1]).loc["plus3_m10", 1000]
    assert (row.ours, row.published) == pytest.approx((np.mean(finals), 0.474))
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_reproduce_lists_the_figures_and_refuses_bad_input_first(tmp_path, capsys):
    reproduce.main([])
    assert set(FIGURES) <= set(capsys.readouterr().out.split())
    for arguments, message in [
        (["pudle"], "Did you mean 'puddle'"),
        (["dam", "--seeds", "0"], "--seeds"),
        (["dam", "--curves", "sdt"], "no curve 'sdt'"),
        (["dam", "--data", str(tmp_path)], "lacks the authors' source samples"),
        (["dam", "seed=3"], "can be changed"),
        (["nas_cifar10"], "mftorch nas-table"),
    ]:
        with pytest.raises(InputError, match=message):
            reproduce.main([*arguments, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_the_tabular_preset_is_a_whole_run(tmp_path, monkeypatch):
    line = ["mftorch", "experiment=mfmcrl_synthetic", "env.snr_db=3", "seed=1", f"hydra.run.dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", [*line, "progress=false", "hydra/job_logging=none", "hydra/hydra_logging=none"])
    main()
    summary, rows = json.loads((tmp_path / "summary.json").read_text()), pd.read_csv(tmp_path / "metrics.csv")
    assert summary["high_episodes"] == 10_000 and summary["eval_return"] > 0.65
    assert rows["eval/mean_reward"].count() == 200
    assert mftorch.load(tmp_path).q_values(0).shape == (8,)

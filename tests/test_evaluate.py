import json

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import mftorch
from mftorch import InputError
from mftorch.cli.evaluate import main
from mftorch.estimators.intervals import controlled_interval, correlation_interval, mean_interval

GAMMA = 0.8
_rng = np.random.default_rng(1)
MOVES, PAY = _rng.dirichlet(np.ones(5), (5, 2)), _rng.normal(size=(5, 2))


def with_policy(task, choose):
    """A learner whose greedy policy is `choose`, from states to action indices."""
    learner = mftorch.FQI(task)
    learner.values = lambda states: np.eye(len(task.actions))[choose(states)]
    return learner


def chain_logs(rng, steps=1500, chance=0.3):
    """Logs of a five-state MDP that take action 1 with this chance."""
    actions, draws, states = 1 * (rng.random(steps) < chance), rng.random(steps), [0]
    for action, draw in zip(actions, draws, strict=True):
        states.append(int(MOVES[states[-1], action].cumsum().searchsorted(draw)))
    rewards = PAY[states[:-1], actions] + rng.normal(0, 0.5, steps)
    return mftorch.Transitions(np.array(states[:-1]), actions, rewards, np.array(states[1:]), np.zeros(steps))


def chain_values(policy):
    return np.linalg.solve(np.eye(5) - GAMMA * np.einsum("sa,sat->st", policy, MOVES), (policy * PAY).sum(1))


def chain_learner(**options):
    spaces = {"observation_space": gym.spaces.Discrete(5), "action_space": gym.spaces.Discrete(2)}
    return with_policy(mftorch.Task(**spaces, gamma=GAMMA, **options), lambda s: PAY.argmax(1)[s[:, 0].astype(int)])


def test_offline_intervals_hold_the_values_of_dynamic_programming():
    learner, held, errors = chain_learner(), [], []
    greedy, logged = chain_values(np.eye(2)[PAY.argmax(1)]), chain_values(np.tile([0.7, 0.3], (5, 1)))
    for seed in range(30):
        logs = chain_logs(np.random.default_rng(seed))
        result = mftorch.evaluate_offline(learner, logs)
        truths = [values[logs.observations].mean() for values in (greedy, logged, greedy - logged)]
        held.append(
            [x.low <= t <= x.high for x, t in zip((result.policy, result.behaviour, result.gain), truths, strict=True)]
        )
        errors.append(result.policy.estimate - truths[0])
        assert "better than the logged" in str(result)
    assert np.mean(held, 0).min() >= 0.85 and abs(np.mean(errors)) < 0.05
    assert result.policy.high - result.policy.low < 7 * np.std(errors)


def test_offline_value_of_episodes_on_continuous_states():
    """Each episode has two steps. The first pays x for action 1; the second pays 1 for action 0."""
    rng = np.random.default_rng(0)
    x, second, actions = rng.random(1000).repeat(2), np.tile([0, 1], 1000), rng.integers(2, size=2000)
    states = np.c_[x, second]
    logs = mftorch.Transitions(
        states, actions, np.where(second, 1 - actions, x * actions), np.c_[x, second + 1], second
    )
    task = mftorch.Task(sources=[logs], gamma=1)
    result = mftorch.evaluate_offline(with_policy(task, lambda states: 1 * (states[:, 1] == 0)), logs)
    assert result.policy.low < x.mean() + 1 < result.policy.high < result.policy.low + 0.2
    assert result.behaviour.low < (x.mean() + 1) / 2 < result.behaviour.high


def test_offline_says_when_the_logs_cannot_support_an_answer():
    rng = np.random.default_rng(0)
    for logs, reason in ((chain_logs(rng, chance=0), "do not show its action"), (chain_logs(rng, 60), "at least 100")):
        result = mftorch.evaluate_offline(chain_learner(), logs)
        assert result.policy is None and "cannot support an answer" in str(result) and reason in str(result)


def test_a_rare_step_beyond_the_data_may_cost_as_much_as_the_worst_logged_one_for_ever():
    """The policy takes action 1 in the rare state 1, which the logs never did. It might fall to -50 a step."""
    states = 1 * (np.arange(2001) % 100 == 99)
    rewards = np.where(np.arange(2000) == 7, -50.0, 0)
    logs = mftorch.Transitions(states[:-1], np.zeros(2000), rewards, states[1:], np.zeros(2000))
    task = mftorch.Task(sources=[logs], action_space=gym.spaces.Discrete(2), gamma=GAMMA)
    result = mftorch.evaluate_offline(with_policy(task, lambda seen: seen[:, 0].astype(int)), logs)
    reach = np.mean(GAMMA ** np.arange(100))
    assert result.unknown == pytest.approx(reach, abs=0.005)
    assert result.gain.low < 0.9 * reach * -50 / (1 - GAMMA)


def test_offline_follows_the_mask_and_refuses_the_training_logs():
    logs = chain_logs(np.random.default_rng(0))
    result = mftorch.evaluate_offline(chain_learner(action_mask=lambda _: [True, False]), logs)
    assert result.policy.low < chain_values(np.tile([1.0, 0], (5, 1)))[logs.observations].mean() < result.policy.high
    with pytest.raises(InputError, match="learned from 1,500 of these steps"):
        mftorch.evaluate_offline(chain_learner(target=logs), logs)


def test_intervals_agree_with_scipy():
    x, y = np.array([1.0, 2, 3, 4, 5]), np.array([2.0, 1, 4, 3, 7])
    assert mean_interval(x)[1:] == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval())
    assert correlation_interval(x, y)[1:] == pytest.approx(stats.pearsonr(x, y).confidence_interval())
    line = stats.linregress(x, y)
    assert controlled_interval(y, x, np.array([3.0, 5])).estimate == pytest.approx(line.intercept + 4 * line.slope)


@pytest.mark.parametrize(
    ("truth", "score", "control"),
    [
        (0, lambda z, e: z, lambda z, e: 50 - 3 * z + e),
        (0, lambda z, e: z, lambda z, e: 9 + e),
        (-3 * stats.norm.sf(1.5), lambda z, e: z - 3 * (e > 1.5), lambda z, e: z),
        (0.5, lambda z, e: 1.0 * (z > 0), lambda z, e: 1.0 * (z > -0.25)),
    ],
    ids=["reversed", "unrelated", "blind to rare failures", "too hopeful"],
)
def test_a_wrong_simulator_does_not_spoil_the_coverage(truth, score, control):
    rng, held = np.random.default_rng(0), []
    for _ in range(600):
        pairs, further = rng.normal(size=(2, 30)), rng.normal(size=(2, 300))
        found = controlled_interval(score(*pairs), control(*pairs), control(*further))
        held.append(found.low <= truth <= found.high)
    assert np.mean(held) > 0.93


class Gamble(gym.Env):
    """Two steps, each of which pays the start state plus `bias` and some noise."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, bias=0.0, noise=0.1, fail_after=np.inf):
        self.bias, self.noise, self.fail_after, self.steps = bias, noise, fail_after, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.age = self.np_random.normal(size=1), 0
        return self.x, {}

    def step(self, action):
        if self.steps >= self.fail_after:
            raise ConnectionError
        self.steps, self.age = self.steps + 1, self.age + 1
        return self.x, self.x[0] + self.bias + self.noise * self.np_random.normal(), self.age == 2, False, {}


def test_a_biased_simulator_narrows_the_interval_and_every_step_is_counted():
    high, low = Gamble(bias=1), Gamble(bias=-20, noise=0)
    learner = with_policy(mftorch.Task(high, low), lambda states: np.zeros(len(states), int))
    result = mftorch.evaluate_online(learner, 50)
    assert result.value.low < 2 < result.value.high
    assert result.value.high - result.value.low < 0.6 * (result.plain.high - result.plain.low)
    assert (learner.ledger.eval_steps, learner.ledger.low_steps) == (high.steps, low.steps) == (100, 3100)
    assert len(learner.target) == learner.ledger.high_steps == 0
    assert not np.isin(mftorch.evaluate_online(learner, 5).scores, result.scores).any()
    assert "gives no interval" in str(mftorch.evaluate_online(learner, 1))


def test_a_broken_simulator_costs_no_expensive_step():
    high = Gamble()
    with pytest.raises(ConnectionError):
        mftorch.evaluate_online(with_policy(mftorch.Task(high, Gamble(fail_after=9)), lambda s: [0] * len(s)), 10)
    assert high.steps == 0


def test_the_command_spends_only_what_is_asked_and_charges_the_checkpoint(tmp_path, capsys):
    path, task = tmp_path / "policy.pt", ["env=gym", "env.high=CartPole-v1", "env.horizon=5"]
    learner = mftorch.FQI(mftorch.Task("CartPole-v1", horizon=5), q=mftorch.Network(steps=0), iterations=2)
    learner.learn(episodes=2).save(path)
    with pytest.raises(InputError, match="--episodes"):
        main([str(path), *task])
    main([str(path), "--episodes", "3", *task])
    assert "15 high-fidelity steps" in capsys.readouterr().out
    assert mftorch.load(path).ledger.eval_steps == 15 and list(tmp_path.iterdir()) == [path]


def test_the_command_scores_a_run_on_a_file_of_logs(tmp_path):
    train, held = (chain_logs(np.random.default_rng(seed)) for seed in range(2))
    mftorch.run(mftorch.FQI(mftorch.Task(target=train, gamma=GAMMA), q=mftorch.Network(steps=0)), tmp_path / "run")
    np.savez(tmp_path / "held.npz", **{name: x for name, x in vars(held).items() if isinstance(x, np.ndarray)})
    main([str(tmp_path / "run"), "--logs", str(tmp_path / "held.npz")])
    (result,) = json.loads((tmp_path / "run" / "evaluations.json").read_text())["evaluations"]
    truth = chain_values(np.eye(2)[mftorch.load(tmp_path / "run").predict(np.arange(5))])[held.observations].mean()
    assert result["policy"]["low"] < truth < result["policy"]["high"]

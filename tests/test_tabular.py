import itertools
import statistics
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.optimize import minimize

import mftorch
from mftorch import MCRL, MFMCRL, InputError, MftorchWarning, Table, TableEnv, Task, Transitions
from mftorch.envs.synthetic import onto_simplex, synthetic_task
from mftorch.experiments.evaluation.exact import optimum, performance, regret
from mftorch.papers.first_visit import COUNT, TOTAL, Estimates, credit, improve
from mftorch.tasks.table_env import TableMap

GAMMA = 0.9


def random_env(seed, states=5, actions=2, rewards=None):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.ones(states), (states, actions))
    rewards = rng.random((states, actions)) if rewards is None else rewards
    return TableEnv(chances, rewards, np.eye(states)[:-1].mean(0), np.arange(states) == states - 1)


def opaque(env):
    """The same environment behind a wrapper, which keeps the compiled loop out."""
    return gym.Wrapper(env)


def solved(env, policy):
    """(S, A) a policy's action values, by linear algebra."""
    onward = env.transitions.toarray() * ~env.terminal
    between_pairs = (onward[:, :, None] * policy).reshape(env.rewards.size, -1)
    values = np.linalg.solve(np.eye(env.rewards.size) - GAMMA * between_pairs, env.rewards.ravel())
    return values.reshape(env.rewards.shape)


def lake(**options):
    return lambda: gym.make("FrozenLake-v1", **options)


def test_the_compiled_update_is_the_papers_estimator():
    def first_visit_returns(pairs, rewards):
        return {p: sum(r * GAMMA**k for k, r in enumerate(rewards[pairs.index(p) :])) for p in pairs}

    def to_low(pair):  # six states of two actions map onto three
        return pair // 2 % 3 * 2 + pair % 2

    rng, paired, simulated, expected = np.random.default_rng(0), defaultdict(list), defaultdict(list), np.zeros(12)
    high, low = Estimates.of(np.zeros((6, 2)), np.zeros((12, 6))), Estimates.of(np.zeros((3, 2)), np.zeros((6, 2)))
    for _ in range(60):
        pairs, walked = (rng.integers(size, size=rng.integers(1, 9), dtype=np.uint32) for size in (12, 6))
        rewards, paid = rng.random(len(pairs)), rng.random(len(walked))
        low_rewards = rewards + rng.normal(0, 0.3, len(pairs))
        for episode in ((to_low(pairs), low_rewards), (walked, paid)):
            credit(low.moments, low.first, *episode, GAMMA)
            for pair, value in first_visit_returns(episode[0].tolist(), episode[1]).items():
                simulated[pair].append(value)
        improve(high, low, pairs, rewards, to_low(pairs), low_rewards, GAMMA, True, np.zeros(2))

        along = first_visit_returns(pairs.tolist(), low_rewards)
        for pair, value in first_visit_returns(pairs.tolist(), rewards).items():
            paired[pair].append((value, along[pair]))
            g_high, g_low = zip(*paired[pair], strict=True)
            alpha = statistics.covariance(g_high, g_low) / statistics.variance(g_low) if len(g_low) > 1 else 0
            expected[pair] = np.mean(g_high) + alpha * (np.mean(simulated[to_low(pair)]) - np.mean(g_low))
        assert high.values.ravel() == pytest.approx(expected, rel=1e-9)
    assert low.values == pytest.approx(expected.reshape(2, 3, 2).sum(0))
    assert high.best[:, 1].tolist() == high.values.argmax(1).tolist()
    assert low.best[:, 1].tolist() == low.values.argmax(1).tolist()


def test_mcrl_averages_first_visit_returns_of_logs():
    logs = Transitions([0, 0, 1, 0], [0, 0, 1, 0], [1.0, 2.0, 4.0, 7.0], [0, 1, 2, 2], [0, 0, 1, 1])
    learner = MCRL(Task(target=logs, gamma=0.5)).fit()
    assert learner.q_values([0, 1]).tolist() == [[(1 + 1 + 1 + 7) / 2, 0], [0, 4]]


@pytest.mark.parametrize(("wrap", "episodes", "tolerance"), [(lambda env: env, 300, 0.03), (opaque, 12, 0.2)])
def test_rollouts_value_the_fixed_policy_and_the_estimate_inherits_their_bias(wrap, episodes, tolerance):
    high = random_env(0)
    low = random_env(1, rewards=high.rewards)
    task = Task(wrap(high), wrap(low), gamma=GAMMA)
    learner = MFMCRL(task, epsilon=0.8, low_returns=100, rollout_policy="fixed").learn(episodes)
    assert (learner.compiled is None) == (wrap is opaque)
    exact = solved(low, np.tile([0.8, 0.2], (5, 1)))[:-1].ravel()  # a random action has the chance 0.8 * (1 - 1/2)
    moments, visits = learner.low.moments[:8], learner.high.moments[:8, COUNT]
    assert moments[:, TOTAL] / moments[:, COUNT] == pytest.approx(exact, abs=tolerance)
    assert (moments[:, COUNT] >= 101 * visits).all()
    # With equal rewards the high-fidelity returns cancel, and the simulator's value is what is left.
    assert learner.high.values.ravel()[:8][visits > 2] == pytest.approx(exact[visits > 2], abs=1.5 * tolerance)


@pytest.mark.parametrize("wrap", [lambda env: env, opaque])
def test_each_visited_pair_gains_exactly_m_returns(wrap):
    one_step = TableEnv(np.tile([0.0, 1.0], (2, 2, 1)), [[1, 2], [0, 0]], [1, 0], [False, True])
    other = TableEnv(one_step.transitions, [[5, 6], [0, 0]], [1, 0], [False, True])
    learner = MFMCRL(Task(wrap(one_step), wrap(other)), low_returns=3, epsilon=1.0)
    checking = learner.learn(0).ledger.low_steps
    assert learner.learn(40).ledger.low_steps - checking == 40 * (1 + 3)
    assert learner.q_values(0).tolist() == [1, 2]  # returns with no variance get no correction


def test_a_state_map_gives_the_same_run_as_a_function_or_as_a_table():
    high, low = random_env(0, states=7), random_env(1, states=4)
    maps = (lambda state: state // 2, TableMap(high, low, np.arange(7) // 2))
    first, second = (MFMCRL(Task(high, low, state_map=state_map)).learn(200) for state_map in maps)
    assert first.compiled is not None
    assert np.array_equal(first.high.values, second.high.values)
    assert first.low.values == pytest.approx(np.pad(first.high.values, ((0, 1), (0, 0))).reshape(4, 2, 2).sum(1))


@pytest.mark.parametrize(
    ("make", "episodes"),
    [(lambda: synthetic_task(30, 3), 170), (lambda: Task(lake(), lake(is_slippery=False)), 30)],
)
def test_a_saved_learner_continues_as_if_it_had_not_stopped(make, episodes, tmp_path):
    whole = MFMCRL(make(), seed=3, low_returns=2).learn(2 * episodes)
    MFMCRL(make(), seed=3, low_returns=2).learn(episodes).save(tmp_path / "half.pt")
    resumed = mftorch.load(tmp_path / "half.pt", make()).learn(episodes)
    assert resumed.ledger == whole.ledger
    resumed.save(tmp_path / "whole.pt")
    states = np.arange(16)
    assert np.array_equal(mftorch.load(tmp_path / "whole.pt").q_values(states), whole.q_values(states))
    assert np.array_equal(resumed.low.moments, whole.low.moments)


def test_the_compiled_loop_keeps_its_budget_and_no_samples():
    rounds = []
    learner = MFMCRL(synthetic_task(30, 3)).learn(120, callback=lambda done: rounds.append(done.ledger.high_episodes))
    assert rounds == [50, 100, 120] == [row["budget/high_episodes"] for row in learner.history]
    before = learner.ledger.high_steps
    assert learner.learn(steps=1234).ledger.high_steps == before + 1234
    assert len(learner.target) == 0


def test_a_good_simulator_cuts_the_variance_and_the_regret():
    def run(kind, snr_db, **settings):
        return [kind(synthetic_task(50, 4, snr_db, seed), seed=seed, **settings).learn(1500) for seed in range(6)]

    alone, helped, noisy = run(MCRL, 3), *(run(MFMCRL, snr, rollout_policy="fixed") for snr in (3, -10))
    assert np.mean([regret(learner) for learner in helped]) < 0.7 * np.mean([regret(learner) for learner in alone])
    factors = [np.median([x.metrics["control_variate/variance_ratio"] for x in group]) for group in (helped, noisy)]
    assert factors[0] < 0.08 < 0.3 < factors[1]


def test_without_a_simulator_mfmcrl_is_mcrl():
    with pytest.warns(MftorchWarning, match="plain MCRL"):
        learner = MFMCRL(Task(random_env(0))).learn(100)
    assert np.array_equal(learner.high.values, MCRL(Task(random_env(0))).learn(100).high.values)


@pytest.mark.parametrize("score", ["total", "discounted", "mean"])
def test_the_exact_score_is_what_evaluation_estimates(score):
    learner = MCRL(Task(random_env(2), gamma=GAMMA, score=score, horizon=6)).learn(20)
    scores = learner.evaluate(100_000)
    assert performance(learner).score == pytest.approx(scores.mean(), abs=4 * scores.std() / len(scores) ** 0.5)


def test_the_optimum_is_the_best_of_all_policies():
    env = random_env(3)
    policies = (np.eye(2)[list(actions)] for actions in itertools.product(range(2), repeat=5))
    best = max(env.start_chances @ (policy * solved(env, policy)).sum(1) for policy in policies)
    assert optimum(Task(env, gamma=GAMMA)).value == pytest.approx(best)
    assert optimum(Task(lake(), gamma=1.0)).value == pytest.approx(14 / 17)
    assert optimum(Task(lake(is_slippery=False), gamma=GAMMA)) == pytest.approx((GAMMA**5, 1))
    with pytest.raises(InputError, match="TableEnv"):
        optimum(Task("CartPole-v1"))


def test_successors_are_drawn_with_their_probabilities():
    env, rng = random_env(4, states=9), np.random.default_rng(0)
    drawn, rewards, ended = env.transition(np.full((200_000, 1), 2.0), np.ones(200_000, int), rng)
    assert np.bincount(drawn[:, 0].astype(int)) / 200_000 == pytest.approx(env.transitions.toarray()[5], abs=0.004)
    assert (rewards == env.rewards[2, 1]).all() and np.array_equal(ended, drawn[:, 0] == 8)
    check_env(env, skip_render_check=True)


def test_the_synthetic_mdp_follows_its_recipe():
    task = synthetic_task(snr_db=-6)
    high, low = task.high.batch, task.simulators[0].batch
    assert high.transitions.toarray()[:, -1] == pytest.approx(0.1)
    assert high.start_chances[:10].sum() == pytest.approx(1) and high.rewards.mean() == pytest.approx(0.25, abs=0.02)
    assert np.mean((low.rewards - high.rewards) ** 2) / np.mean(high.rewards**2) == pytest.approx(10**0.6, rel=0.1)
    assert np.array_equal(synthetic_task(snr_db=3).high.batch.rewards, high.rewards)
    row = np.random.default_rng(0).normal(0.1, 0.4, 6)
    total = {"type": "eq", "fun": lambda p: p.sum() - 1}
    nearest = minimize(
        lambda p: ((p - row) ** 2).sum(), np.ones(6) / 6, bounds=[(0, 1)] * 6, constraints=total, tol=1e-13
    ).x
    assert onto_simplex(row[None])[0] == pytest.approx(nearest, abs=1e-5)


@pytest.mark.parametrize(
    ("unseen", "expected"), [(None, [[2, 6, 4], [1, 1, 1], [3] * 3]), (0.0, [[2, 6, 0], [0, 0, 1], [0] * 3])]
)
def test_a_table_holds_means_and_fills_in_the_rest(unseen, expected, tmp_path):
    logs = Transitions([0, 0, 0, 1], [0, 0, 1, 2], [1.0, 3.0, 6.0, 1.0], [2] * 4, [1] * 4)
    mftorch.FQI(Task(target=logs), q=Table(unseen=unseen)).fit().save(tmp_path / "table.pt")
    assert mftorch.load(tmp_path / "table.pt").q_values([0, 1, 2]).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "episodes", "settings"),
    [(mftorch.FQI, 400, {}), (mftorch.MC, 400, {}), (mftorch.MFMC, 2, {"low_steps": 1500}), (MFMCRL, 400, {})],
)
def test_every_learner_solves_the_lake_with_a_table(kind, episodes, settings):
    small = lake(desc=["SFF", "FHF", "FFG"], is_slippery=False)
    learner = kind(Task(small, small, gamma=GAMMA), q=Table(), **settings).learn(episodes)
    assert learner.evaluate(1).tolist() == [1]


def test_counts_undo_a_sources_wrong_odds():
    def bets(count, wins):
        """Action 0 leads to the prize in `wins` of ten tries, and action 1 pays 0.5 for sure."""
        outcome = np.where(np.arange(count) % 10 < wins, 1, 2)
        states, actions = np.repeat([0, 0, 1, 2], count), np.repeat([0, 1, 0, 0], count)
        rewards, ends = np.repeat([0, 0.5, 1, 0], count), np.repeat([0, 1, 1, 1], count)
        return Transitions(states, actions, rewards, np.r_[outcome, np.full(3 * count, 3)], ends)

    task = Task(target=bets(40, 2), sources=[bets(300, 9)], gamma=1.0)
    assert mftorch.IWFQI(task, q=Table()).fit().q_values(0) == pytest.approx([0.2, 0.5], abs=0.04)
    assert mftorch.IWFQI(task, q=Table(), weigh=False).fit().predict(0) == 0


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mftorch.FQI(Task("CartPole-v1"), q=Table()), "needs discrete states"),
        (lambda: MCRL(Task(lake()), q=mftorch.Network()), "needs q=table"),
        (lambda: MFMCRL(Task(lake()), rollout_policy="fix"), "Did you mean 'fixed'"),
        (lambda: MFMCRL(Task(lake(), [lake(), lake()])).learn(1), "takes one simulator"),
        (lambda: MFMCRL(Task(lake(), lake(), action_mask=lambda s: [1] * 4)).learn(1), "action_mask"),
        (lambda: MFMCRL(Task(random_env(0), random_env(1), state_map=lambda s: s + 9)).learn(1), "state_map"),
        (lambda: TableEnv(np.ones((2, 1, 2)), [[0], [0]], [1, 0], [0, 1]), "state 0, action 0 sum to 2"),
        (lambda: TableEnv(np.ones((2, 2)), [[0], [0]], [1, 0], [0, 1]), "must have the shape"),
        (lambda: TableEnv([[[2, -1]], [[0, 1]]], [[0], [0]], [1, 0], [0, 1]), "negative"),
        (lambda: TableMap(random_env(0), random_env(1), np.arange(5) + 1), "for each high-fidelity state"),
        (lambda: synthetic_task(snr_db="loud"), "snr_db"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()

"""The default learners among discrete states, against hand calculations and dynamic programming."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.sparse import csr_array
from worlds import Chain, logs, slippery

import mftorch
from mftorch import FQI, IWFQI, MC, MFMC, Rollout, Table, TableEnv, Task, Transitions, envs
from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.planning import Plan
from mftorch.experiments.evaluation.exact import optimum, performance, regret


def lake(change=None, **options):
    """`change` takes a state's moves and an action to that action's new outcomes."""
    env = gym.make("FrozenLake-v1", **options)
    if change:
        env.unwrapped.P = {s: {a: change(moves, a) for a in moves} for s, moves in env.unwrapped.P.items()}
    return env


def noise(seed):
    rng = np.random.default_rng(seed)
    return lake(lambda *_: [(1 / 3, int(rng.integers(16)), rng.normal(), rng.random() < 0.1) for _ in range(3)])


def maze(side=8, door=1, goal=-1):
    """Two rooms with one door. Every step costs 1 until the goal."""
    row, column = np.divmod(np.arange(side**2)[:, None], side)
    rows, columns = np.add(row, [0, 1, 0, -1]).clip(0, side - 1), np.add(column, [-1, 0, 1, 0]).clip(0, side - 1)
    columns = np.where((column + columns == side - 1) & (row != door), column, columns)
    cells = np.eye(side**2)
    return TableEnv(
        cells[rows * side + columns], -np.ones((side**2, 4)), cells[side * (side - 1)], cells[goal], horizon=100
    )


def test_a_tally_merges_equal_steps():
    rows = Tally(
        (3, 1), *map(np.array, ([1, 0, 1, 1], [2, 2, 2, 5], [1.0] * 4, [1.0, 7.0, 3.0, 0.0], [0.0] * 4, [0.0] * 4))
    )
    tally = Tally.join([rows[:2], rows[2:]])
    assert [column.tolist() for column in tally.arrays().values()] == [
        [0, 1, 1],
        [2, 2, 5],
        [1, 2, 1],
        [7, 2, 0],
        [0, 2, 0],
        [0, 0, 0],
    ]
    assert (tally.tries.tolist(), tally.ends.tolist()) == ([1, 3, 0], [0, 1, 0])


def test_a_lifted_step_leaves_the_hidden_column_alone():
    coarse = Tally((2, 1), *map(np.array, ([0, 1], [1, 2], [1.0, 1.0], [5.0, 6.0], [0.0, 0.0], [0.0, 0.0])))
    fine = coarse.lifted(np.array([0, 1, 0, 1]))
    assert (fine.outcomes.tolist(), fine.rewards.tolist()) == ([1, 4, 3, 6], [5, 6, 5, 6])


def test_a_plan_is_solved_with_its_unknown_successors():
    """V0 = 1 + 0.5 * V1, and V1 = 2 + 0.5 * (V1 / 2 + V0 / 4)."""
    onward = csr_array(np.array([[0, 1.0, 0, 0], [0, 0, 0.25, 0]]))
    stay, far = np.array([[0], [0.5]]), np.array([[0], [0.25]])
    plan = Plan(np.array([[1.0], [2.0]]), onward, stay, far, np.array([1.0, 0]), np.arange(2), 0.5)
    assert plan.solve(np.zeros(2), 1e-12, 1000) == pytest.approx([28 / 11, 34 / 11])


def test_shrinkage_finds_the_variances_and_the_mixture():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 2, (2000, 1)) + rng.normal(0, 3, (2000, 3))
    found = shrinkage.effects(np.full(2000, 3.0), values.mean(1), 3 * values.var(1).sum(), 1e-9)
    assert (found.between, found.within) == pytest.approx((4, 9), rel=0.1)

    offered = rng.dirichlet(np.ones(5), (400, 2))
    counts = np.array([rng.multinomial(30, rng.dirichlet(10 * row)) for row in np.array([0.7, 0.3]) @ offered])
    groups, outcomes = np.nonzero(counts)
    forecasts = (
        offered[groups, :, outcomes],
        counts[groups, outcomes],
        groups,
        np.full((400, 2), 1e9),
        np.zeros(400, int),
    )
    fit = shrinkage.mixture(shrinkage.Forecasts(*forecasts), np.full((1, 2), 0.5), np.full(2, 0.1), True)
    assert (fit.weights[0, 0], fit.strength) == (pytest.approx(0.7, abs=0.05), pytest.approx(10, rel=0.3))


@pytest.mark.parametrize("kind", [MFMC, IWFQI])
@pytest.mark.parametrize(
    "simulator",
    [
        lambda: lake(is_slippery=False),
        lambda: lake(success_rate=0.6),
        lambda: lake(lambda moves, action: moves[(action + 2) % 4]),
    ],
    ids=["no slips", "fewer slips", "reversed"],
)
def test_a_few_real_steps_calibrate_the_lake(kind, simulator):
    learner = kind(Task(lake(), simulator())).learn(steps=200)
    assert performance(learner).score > 0.7 and learner.q_values(np.arange(16)).max() <= 1.01
    assert learner.set_aside == []


def test_few_episodes_solve_the_synthetic_task():
    task = envs.synthetic_task(states=50, snr_db=3)
    helped, alone = (
        performance(kind(task, Table(), **more).learn(15)).score
        for kind, more in [(MFMC, {"low_steps": 1000}), (MC, {})]
    )
    assert helped > optimum(task).score - 0.05 and helped > alone + 0.05


@pytest.mark.parametrize("kind", [MC, FQI])
def test_exploration_finds_the_way_through_a_maze(kind):
    assert regret(kind(Task(maze())).learn(steps=1000)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_exploration_gets_past_the_cliff(seed):
    learner = MC(Task("CliffWalking-v1", horizon=200), seed=seed).learn(steps=300).learn(steps=300)
    assert performance(learner).score == pytest.approx(-13)


@pytest.mark.parametrize("wrong", [{"door": 6}, {"goal": 40}], ids=str)
def test_a_simulator_that_is_wrong_in_one_place_is_overruled_there(wrong):
    task = Task(maze(), maze(**wrong))
    assert regret(MFMC(task).fit()) > 1
    assert regret(MFMC(task).learn(steps=800)) == pytest.approx(0, abs=1e-6)


def test_a_simulator_of_noise_is_set_aside_and_leaves_no_trace():
    learner = MFMC(Task(lake(), noise(0)), low_steps=2000).learn(steps=500)
    alone = MC(Task(lake())).observe(Transitions(*columns(learner.target))).fit()
    assert learner.set_aside == ["simulator_1"] and learner.metrics["control_variate/trust"] == 0
    np.testing.assert_allclose(learner.q_values(np.arange(16)), alone.q_values(np.arange(16)))


def columns(samples):
    states, next_states = (part[:, 0].astype(int) for part in (samples.states, samples.next_states))
    return states, samples.actions, samples.rewards, next_states, samples.terminated > 0


def test_the_weights_find_one_good_source_among_bad_ones():
    sources = {f"bad_{n}": Rollout(noise(n), steps=1000) for n in range(3)} | {"good": Rollout(lake(), steps=4000)}
    weighed, pooled = (IWFQI(Task(lake(), sources=sources), weigh=w).learn(steps=200) for w in (True, False))
    assert sorted(weighed.set_aside) == ["bad_0", "bad_1", "bad_2"] and weighed.metrics["weights/share/good"] > 0.8
    assert performance(weighed).score > 0.6 > 0.3 > performance(pooled).score


def test_alpha_runs_from_the_real_mean_to_the_simulators():
    """Action 0 reaches the paying state in two of ten real tries, and always in the simulator."""

    class Fixed(MFMC):
        def alpha(self, returns, controls, episode, trust):
            assert controls.shape == (len(returns), len(trust)) == (len(episode), 2)
            return np.array([1, self.value])

    simulator = TableEnv(np.eye(4)[[[1], [3], [3], [3]]], [[0], [1], [0], [0]], [1, 0, 0, 0], [0, 0, 0, 1])
    states = np.repeat([0, 1, 2], 200)
    next_states = np.r_[np.where(np.arange(200) % 10 < 2, 1, 2), np.full(400, 3)]
    real = Transitions(states, 0 * states, 1.0 * (states == 1), next_states, next_states == 3)
    task = Task(target=real, low=simulator, gamma=1.0, observation_space=simulator.observation_space)
    for Fixed.value, expected in [(0, 0.2), (0.5, 0.6), (1, 1)]:
        assert Fixed(task).fit().q_values(0) == pytest.approx([expected], abs=0.01)
    assert MFMC(task, control_variate=False).fit().metrics["control_variate/alpha"] == 0
    assert MFMC(task).fit().q_values(0) == pytest.approx([0.2], abs=0.01)


def test_the_control_variate_earns_its_place_on_the_lake():
    task = Task(lake(), lake(success_rate=0.6))
    full, bare = (MFMC(task, low_steps=4000, control_variate=on).learn(steps=200) for on in (True, False))
    assert performance(full).score > performance(bare).score + 0.2
    assert full.metrics["control_variate/variance_ratio"] < 0.2


def test_illegal_actions_are_neither_tried_nor_counted_on():
    class Strict(Chain):
        def move(self, state, action):
            assert (state, action) != (1, 1)
            return super().move(state, action)

    plant, simulator = (Strict(env.moves, env.rewards) for env in (slippery(0.7), slippery(0.7)))
    learner = MFMC(Task(plant, simulator, gamma=0.8, action_mask=lambda state: [True, state != 1])).learn(episodes=20)
    barred = Chain(plant.moves, [[0, 0], [0, -np.inf], [1, 1]])
    np.testing.assert_allclose(learner.q_values([0, 1, 2]), barred.optimal_values(), atol=0.15)


def lamp_task():
    """The maze with a lamp, which the simulator does not show."""
    low = maze(4, door=2)
    both = np.kron(np.eye(2), low.transitions.toarray())
    high = TableEnv(
        both.reshape(32, 4, 32), -np.ones((32, 4)), np.tile(low.start_chances, 2) / 2, np.tile(low.terminal, 2), (2, 16)
    )
    return Task(high, low, state_map=lambda observation: int(observation[1]))


def test_a_state_map_lifts_the_simulator():
    learner = MFMC(lamp_task()).learn(episodes=1)
    assert regret(learner) == pytest.approx(0, abs=1e-6) and learner.low_policy()[0](np.array([[14.0]])).argmax() == 2


@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        (MFMC, lambda: Task(lake(), lake(success_rate=0.6)), {"low_steps": 500}),
        (MFMC, lambda: envs.synthetic_task(states=10), {"low_steps": 100}),
        (MFMC, lamp_task, {}),
        (IWFQI, lambda: Task(maze(4), maze(4, door=2)), {}),
        (IWFQI, lambda: Task(slippery(0.7), sources=[logs(slippery(0.9), 100)]), {}),
    ],
)
def test_a_loaded_learner_continues_exactly(kind, task, settings, tmp_path):
    learner = kind(task(), **settings).learn(steps=50)
    learner.save(tmp_path / "policy.pt")
    states = learner.target.states
    np.testing.assert_array_equal(mftorch.load(tmp_path / "policy.pt").values(states), learner.values(states))
    loaded = mftorch.load(tmp_path / "policy.pt", task()).learn(steps=80)
    np.testing.assert_array_equal(loaded.values(states), learner.learn(steps=80).values(states))
    assert loaded.history == learner.history


def test_a_fit_of_the_users_own_is_not_bypassed():
    class Myopic(FQI):
        def targets(self, rewards, discounts, next_values):
            return rewards

    task = Task(slippery(0.7), gamma=0.8)
    assert Myopic(task, Table()).learn(episodes=10).q_values(2).tolist() == [1, 1]

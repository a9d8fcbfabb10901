import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from worlds import LEARNERS, Chain, Counted, Line, line_task, logs, quick, slippery

import mftorch
from mftorch import FQI, IWFQI, MC, MFMC, Task, envs
from mftorch.learners.baselines import CheapOnly, FineTuned, Pooled
from mftorch.transfer.source_samples import source_samples


@pytest.mark.parametrize("kind", LEARNERS)
@pytest.mark.parametrize("gamma", [0.9, 0.999])
def test_a_time_limit_is_no_terminal_state(kind, gamma):
    def make():
        return Chain([[[1]]], [[1]], limit=5)

    learner = quick(kind, Task(make, make, [logs(make(), 20)], gamma=gamma)).learn(episodes=4)
    assert learner.q_values(0) == pytest.approx([1 / (1 - gamma)], rel=0.002)


@pytest.mark.parametrize("kind", LEARNERS)
def test_values_match_dynamic_programming_whatever_the_cheap_data_says(kind):
    """The rewards agree and the dynamics do not: the simulator's best action is the plant's worst."""
    plant, simulator = slippery(0.7), slippery(0.05)
    task = Task(plant, simulator, [logs(simulator, 3000)], gamma=0.8)
    learner = quick(kind, task, round_episodes=200, epsilon=0.4).learn(episodes=400)
    assert np.abs(simulator.optimal_values() - plant.optimal_values()).max() > 1.5
    np.testing.assert_allclose(learner.q_values([0, 1, 2]), plant.optimal_values(), atol=0.2)
    assert learner.predict([0, 1, 2]).tolist() == [1, 1, 1]


class Fork(Counted):
    """Action 1 lands at +-`spread`, action 0 at +-0.5. The second step pays the square of where it landed."""

    observation_space, action_space = spaces.Box(-2, 2, (2,), np.float64), spaces.Discrete(2)

    def __init__(self, spread):
        self.spread = spread

    def start(self):
        return np.array([0, self.np_random.normal(0, 0.05)])

    def move(self, state, action):
        if state[0] > 0.5:
            return np.array([2.0, 0.0]), state[1] ** 2, True
        side = self.np_random.choice([-1, 1]) * (self.spread if action else 0.5)
        return np.array([1, side + self.np_random.normal(0, 0.05)]), 0.0, False


def test_mfmc_is_consistent_where_no_shift_of_the_mean_can_help():
    learner = quick(MFMC, Task(Fork(1.0), Fork(0.0), gamma=0.9), round_episodes=250, epsilon=0.5, draws=2)
    assert learner.fit().q_values([0.0, 0.0]) == pytest.approx([0.9 * 0.25, 0], abs=0.05)
    assert learner.learn(episodes=500).q_values([0.0, 0.0]) == pytest.approx([0.9 * 0.25, 0.9], abs=0.07)
    assert learner.metrics["control_variate/trust"] < 0.1


@pytest.mark.parametrize("solver", ["table", "fitted"])
def test_a_right_simulator_is_trusted_and_removes_most_of_the_variance(solver):
    task = Task(slippery(0.7), slippery(0.7), gamma=0.8)
    learner = quick(MFMC, task, solver=solver, round_episodes=30).learn(episodes=30)
    assert learner.metrics["control_variate/variance_ratio"] < 0.4
    assert learner.metrics["control_variate/correlation"] > 0.8


def test_the_control_variate_brings_a_networks_values_closer_to_dynamic_programming():
    """The simulator has the right moves and half the pay, so the values have to come from the real returns."""

    def error(seed, **settings):
        low = Chain(slippery(0.7).moves, 0.5 * slippery(0.7).rewards)
        task = Task(slippery(0.7), low, gamma=0.8)
        learner = quick(MFMC, task, solver="fitted", calibrate=False, round_episodes=30, seed=seed, **settings)
        return np.square(learner.learn(episodes=30).q_values([0, 1, 2]) - slippery(0.7).optimal_values()).mean()

    assert sum(error(seed) for seed in range(4)) < sum(error(seed, control_variate=False) for seed in range(4))


def test_the_best_of_several_simulators_leads():
    plant = slippery(0.8)
    learner = quick(MFMC, Task(plant, [slippery(0.1), slippery(0.8)], gamma=0.8), round_episodes=5).learn(episodes=5)
    np.testing.assert_allclose(learner.q_values([0, 1, 2]), plant.optimal_values(), atol=0.5)


class Lit(Line):
    """Line with a lamp that the simulator lacks. While it is on, the goal is at -0.5."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(x=self.observation_space, lamp=spaces.Discrete(2))

    def start(self):
        return {"x": super().start(), "lamp": int(self.np_random.integers(2))}

    def move(self, state, action):
        self.goal = -0.5 if state["lamp"] else 0.5
        x, reward, ended = super().move(state["x"], action)
        return {"x": x, "lamp": state["lamp"]}, reward, ended


def test_mfmc_learns_through_a_many_to_one_state_map():
    task = Task(Lit(), Line(push=0.15), state_map=lambda observation: observation["x"], gamma=0.8)
    learner = MFMC(task, mftorch.Network(steps=60), low_steps=2000, round_episodes=20, epsilon=0.3).learn(episodes=60)
    x = np.array([[-0.9], [0.0], [0.9]])
    assert learner.predict({"x": x, "lamp": [0] * 3}).tolist() == [1, 1, 0]
    assert learner.predict({"x": x, "lamp": [1] * 3}).tolist() == [1, 0, 0]


def test_mfmc_balances_a_pole_whose_simulator_falls_at_other_times():
    task = Task("CartPole-v1", envs.CartPole(half_length=0.25, force=15, wind=5, angle_limit=24), horizon=200)
    learner = MFMC(task, low_steps=10_000, round_episodes=3).learn(episodes=6)
    assert learner.evaluate(5).mean() > 150  # a random policy lasts 22 steps


def test_a_prize_at_the_goal_is_not_smeared_over_other_steps():
    task = Task(gym.make("FrozenLake-v1", success_rate=0.8), gym.make("FrozenLake-v1", is_slippery=False), gamma=0.95)
    learner = quick(MFMC, task, round_episodes=30, low_steps=3000).learn(episodes=30)
    assert learner.q_values(np.arange(16)).max() <= 1.01
    assert learner.evaluate(50).mean() > 0.5


@pytest.mark.parametrize("kind", [IWFQI, MFMC])
@pytest.mark.parametrize("wrong", [{"push": -0.2}, {"pay": -1}], ids=["reversed actions", "reversed rewards"])
def test_misleading_cheap_data_is_set_aside_and_the_user_is_told(kind, wrong):
    task = line_task(low=Line(**wrong), sources={"simulator_1": logs(Line(**wrong), 1000)})
    what = "rewards" if "pay" in wrong else "transitions"
    with pytest.warns(mftorch.MftorchWarning, match=f"The {what} of simulator_1 do not match") as told:
        learner = quick(kind, task, round_episodes=4, epsilon=0.5).learn(episodes=8)
    assert Line().solved_by(learner) and learner.set_aside == ["simulator_1"] and len(told) == 1


@pytest.mark.filterwarnings("ignore:The .* do not match")
@pytest.mark.parametrize("kind", [IWFQI, MFMC])
def test_the_one_good_source_among_bad_ones_is_kept(kind):
    cheap = [Line(push=-0.2), Line(push=0.1), Line(noise=2.0), Line(pay=-1)]
    named = {f"simulator_{number}": logs(env, 300) for number, env in enumerate(cheap, 1)}
    learner = quick(kind, line_task(low=cheap, sources=named), round_episodes=6, epsilon=1.0).learn(episodes=6)
    assert sorted(learner.set_aside) == ["simulator_1", "simulator_3", "simulator_4"] and Line().solved_by(learner)


@pytest.mark.filterwarnings("ignore:The .* do not match")
def test_with_every_source_set_aside_iwfqi_is_fqi():
    task = line_task(sources=[logs(Line(push=-0.2), 300)], target=logs(Line(), 40, seed=1))
    one, other = (quick(kind, task).learn(episodes=4) for kind in (IWFQI, FQI))
    np.testing.assert_array_equal(one.q_values(one.target.states), other.q_values(one.target.states))


@pytest.mark.parametrize("kind", [IWFQI, MFMC])
def test_an_exact_copy_of_a_system_without_noise_needs_no_correction(kind):
    task = line_task(high=Line(noise=0), low=Line(noise=0), sources=[logs(Line(noise=0), 200)])
    learner = quick(kind, task).learn(episodes=3)
    assert Line().solved_by(learner) and not learner.set_aside


def test_a_model_may_miss_an_ending_where_no_action_is_legal():
    learner = quick(FQI, line_task(action_mask=lambda x: [x[0] < 2] * 2)).learn(episodes=3)
    assert np.isfinite(learner.domain.modelled_values(np.array([[0.0], [3.0]]), learner.values)).all()


def test_a_source_that_cannot_be_set_to_a_state_is_practised_in():
    class Unsettable(Line):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    task = Task(Line(), sources={"s": mftorch.Rollout(Unsettable(), steps=200)}, gamma=0.8)
    learner = FQI(task)
    rewards = source_samples(learner, learner.domain)[0]["s"].rewards
    assert len(rewards) == 200 and rewards[100:].mean() > rewards[:50].mean() + 0.1


@pytest.mark.parametrize("kind", LEARNERS)
@pytest.mark.parametrize("units", [{"scale": 1e4, "shift": 1e7, "pay": 1e6}, {"scale": 1e-4, "pay": 1e-3}], ids=str)
def test_units_do_not_matter(kind, units):
    task = line_task(high=Line(**units), low=Line(push=0.15, **units), sources=[logs(Line(push=0.15, **units), 200)])
    assert Line(**units).solved_by(quick(kind, task, round_episodes=40, epsilon=1.0).learn(episodes=40))


@pytest.mark.filterwarnings("ignore:The .* do not match")
def test_the_order_of_sources_does_not_matter():
    sources = [logs(Line(push=push), 100, seed) for seed, push in enumerate((0.1, 0.3, -0.2))]
    one, other = (quick(IWFQI, line_task(sources=order)).learn(episodes=2) for order in (sources, sources[::-1]))
    np.testing.assert_array_equal(one.q_values(one.target.states), other.q_values(one.target.states))


@pytest.mark.parametrize(("kind", "plain"), [(IWFQI, FQI), (MFMC, MC)])
def test_without_cheap_data_a_learner_is_its_baseline(kind, plain):
    with pytest.warns(mftorch.MftorchWarning, match="runs as plain"):
        bare = quick(kind, line_task().without_cheap_data()).learn(episodes=3)
    states = bare.target.states
    np.testing.assert_array_equal(bare.q_values(states), quick(plain, line_task()).learn(episodes=3).q_values(states))


def test_logs_alone_and_then_more_logs():
    learner = quick(IWFQI, Task(target=logs(Line(), 15), sources=[logs(Line(push=0.1), 300, 1)], gamma=0.8)).fit()
    assert Line().solved_by(learner.observe(logs(Line(), 100, 2)).fit())
    assert (len(learner.target), learner.ledger.high_steps) == (115, 0)


@pytest.mark.parametrize("simulator", [False, True])
def test_baselines_believe_the_cheap_data_until_they_are_fine_tuned(simulator):
    task = line_task(low=Line(goal=-0.5), sources=[logs(Line(goal=-0.5), 3000)])
    if simulator:
        task = Task(Line(), batched_line(-0.5), gamma=0.8)
    results = {
        kind: quick(kind, task, simulator=simulator, round_episodes=50, epsilon=1.0).learn(episodes=50).predict([0.0])
        for kind in (CheapOnly, Pooled, FineTuned)
    }
    assert results == {CheapOnly: 0, Pooled: 0, FineTuned: 1}


def batched_line(goal):
    class Batched(mftorch.BatchEnv):
        observation_space, action_space, horizon = Line().observation_space, Line.action_space, 10

        def starts(self, count, rng):
            return rng.uniform(-1, 1, (count, 1))

        def transition(self, states, actions, rng):
            moved = (states + rng.normal(0.4 * actions - 0.2, 0.02)[:, None]).clip(-1, 1)
            return moved, -np.abs(moved[:, 0] - goal), np.zeros(len(states), bool)

    return Batched()


def test_evaluation_does_not_change_what_is_learned():
    plain = quick(FQI, line_task(), round_episodes=2).learn(episodes=4)
    watched = quick(FQI, line_task(), round_episodes=2).learn(episodes=4, callback=lambda learner: learner.evaluate(2))
    np.testing.assert_array_equal(plain.q_values(plain.target.states), watched.q_values(plain.target.states))


def test_sources_with_no_weight_leave_the_target_and_nan_weights_stop_the_fit():
    class Dismissive(IWFQI):
        value = 0.0

        def weights(self, samples, outcomes, target, source):
            return np.full((2, len(samples)), self.value)

    learner = quick(Dismissive, line_task(target=logs(Line(), 200))).fit()
    assert learner.metrics["weights/share/target"] == 1 and Line().solved_by(learner)
    learner.value = np.nan
    with pytest.raises(mftorch.NumericalError, match="weights"):
        learner.fit()
    assert Line().solved_by(learner)


def test_a_diverging_network_stops_the_fit():
    with pytest.raises(mftorch.NumericalError, match="no longer finite"):
        quick(FQI, line_task(), q=mftorch.Network(learning_rate=1e30, steps=10)).learn(episodes=3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("kind", LEARNERS)
def test_learning_on_a_gpu_and_loading_on_the_cpu(kind, tmp_path):
    task = line_task(sources=[logs(Line(push=0.15), 1500)])
    learner = quick(kind, task, device="auto", round_episodes=40, epsilon=1.0).learn(episodes=40)
    assert learner.values.head.weights.is_cuda and Line().solved_by(learner)
    learner.save(tmp_path / "policy.pt")
    states = learner.target.states
    np.testing.assert_allclose(
        mftorch.load(tmp_path / "policy.pt").q_values(states), learner.q_values(states), atol=1e-3
    )
    assert Line().solved_by(mftorch.load(tmp_path / "policy.pt", task, device="cuda").learn(episodes=2))

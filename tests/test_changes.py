import json
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from worlds import Chain, Line, Slider, line_task, logs, quick, slippery

import mftorch
from mftorch import Task
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.change_points import change_point
from mftorch.experiments.run import resume, run
from mftorch.learners.changes import first_change
from mftorch.learners.promotion import PROMISE, SURPRISE, Promotion, Score
from mftorch.solvers.constant import ConstantValues


def played(env, policy, episodes, seed=0):
    """`policy` takes the episode's number and the observation."""
    rows = []
    for episode in range(episodes):
        state, cut = env.reset(seed=1000 * seed + episode)[0], False
        while not cut:
            following, reward, _, cut, _ = env.step(action := policy(episode, state))
            rows.append((state, action, reward, following, False))
            state = following
    return mftorch.Transitions(*map(np.array, zip(*rows, strict=True)))


class Plant(Slider):
    """Pushes take `delay` steps to work. `vary` may change the plant before each step."""

    limit = 25

    def __init__(self, vary=lambda plant: None, delay=0):
        super().__init__(gain=0.2)
        self.vary, self.delay = vary, delay

    def move(self, state, action):
        self.vary(self)
        self.pushes = [action, *(self.pushes if self.time > 1 else [0 * action] * self.delay)]
        return super().move(state, self.pushes.pop())


def found_in(plant, seed, tuned_from=99):
    """The first change in 12 episodes, of random pushes and then of a controller's."""
    rng = np.random.default_rng(seed)

    def policy(episode, state):
        push = rng.uniform(-2, 2, 1) if episode < tuned_from else 0.5 - 0.5 * state + rng.normal(0, 0.1)
        return push.clip(-2, 2).astype(np.float32)

    task = Task(plant, target=played(plant, policy, 12, seed))
    return first_change(task.target, task)


@pytest.mark.parametrize("change", [{"gain": -0.2}, {"gain": 0.14}, {"drift": 0.1}, {"goal": 1.0}])
@pytest.mark.parametrize("step", [150, 140])
def test_a_change_is_placed_at_the_first_whole_episode_after_it(change, step):
    assert found_in(Plant(lambda plant: plant.steps > step and vars(plant).update(change)), step) == 150


def own_drift(plant):
    plant.drift = plant.np_random.normal(0, 0.05) if plant.time == 1 else plant.drift


def rare_jumps(plant):
    plant.drift = 3.0 * (plant.np_random.random() < 0.01)


@pytest.mark.parametrize("kind", [{}, {"delay": 4}, {"vary": own_drift}, {"vary": rare_jumps}])
def test_a_new_policy_is_no_change(kind):
    assert [found_in(Plant(**kind), seed, tuned_from=6) for seed in range(4)] == [None] * 4


def test_other_inputs_to_a_broken_line_are_no_change_but_the_same_inputs_are():
    rng, episode = np.random.default_rng(0), np.arange(120) // 10
    x, late, noise = rng.uniform(0, 1, (120, 1)), episode[:, None] >= 7, rng.normal(0, 0.01, (120, 1))
    y = np.where(late, 3 - 2 * x, x) + noise
    assert change_point(x + 1.5 * late, x[:, :0], y, episode) is None
    assert change_point(x, x[:, :0], y, episode) == 70
    assert change_point(x, x[:, :0], 0 * y, episode) is None


class Rewired(Line):
    """Its controls swap after each of the steps `at`."""

    def __init__(self, *at):
        super().__init__()
        self.at = at

    def move(self, state, action):
        self.push *= -1 if self.steps - 1 in self.at else 1
        return super().move(state, action)


def changes_told(warned):
    return [str(one.message).split(".")[0][-8:] for one in warned if "system changed" in str(one.message)]


@pytest.mark.parametrize("kind", [mftorch.IWFQI, mftorch.MFMC])
def test_the_policy_follows_the_plant_and_every_step_is_kept(kind):
    task = line_task(high=(plant := Rewired(60)), sources=None)
    learner = quick(kind, task, round_episodes=6, epsilon=0.5, iterations=12)
    with pytest.warns(MftorchWarning) as warned:
        learner.learn(episodes=12)
    assert changes_told(warned) == [" step 60"]
    assert learner.changes == [60] and plant.push < 0 and plant.solved_by(learner)
    assert len(learner.target) == learner.history[-1]["budget/target_samples"] == plant.steps == 120
    assert [row.get("change/step") for row in learner.history] == [None, None, 60]
    assert np.array_equal(learner.lows[0].paired.states[::8], learner.target.states[60:])


class Watching(mftorch.FQI):
    def update(self, rng):
        self.seen = len(self.target)


@pytest.mark.parametrize(("follow", "changes", "seen"), [(True, [200, 400], 200), (False, [], 600)])
def test_a_subclass_sees_the_steps_handed_over_since_the_last_of_two_changes(follow, changes, seen):
    rng, task = (
        np.random.default_rng(0),
        Task(observation_space=Line().observation_space, action_space=Line.action_space),
    )
    learner = Watching(task, follow_changes=follow)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for push in (0.2, -0.2, 0.2):
            (plant := Line(push=push)).limit = 200  # one unbroken stretch
            learner.observe(played(plant, lambda *_: rng.integers(2), 1)).fit()
    assert (learner.changes, learner.seen, len(changes_told(warned))) == (changes, seen, len(changes))


class Swapping(Chain):
    def move(self, state, action):
        return super().move(state, action if self.steps <= 150 else 1 - action)


@pytest.mark.filterwarnings("ignore:The .* set aside")
def test_a_table_follows_and_resumes_exactly(tmp_path):
    before, after = slippery(0.97), slippery(0.03)

    def task(steps=0):
        (plant := Swapping(before.moves, before.rewards)).steps = steps
        return Task(plant, slippery(0.97), gamma=0.8)

    whole, halted = (mftorch.MFMC(task(), low_steps=1000, round_episodes=15, epsilon=0.5) for _ in range(2))
    with pytest.warns(MftorchWarning, match="before step 150"):
        whole.learn(episodes=40)
        run(halted, tmp_path, episodes=30, progress=False)
    with warnings.catch_warnings(record=True) as warned:
        resume(tmp_path, task(300), episodes=40, progress=False)
    assert not changes_told(warned)
    assert json.loads((tmp_path / "summary.json").read_text())["changes"] == [150]
    resumed = mftorch.load(tmp_path)
    assert np.array_equal(resumed.target.actions, whole.target.actions)
    assert np.array_equal(resumed.q_values(np.arange(3)), whole.q_values(np.arange(3)))
    assert whole.solver.name == "table"
    np.testing.assert_allclose(whole.q_values(np.arange(3)), after.optimal_values(), atol=0.3)


def test_a_champion_of_the_old_plant_is_dropped():
    learner = mftorch.FQI(Task(Line()))
    learner.values = champion = ConstantValues(np.zeros(2))
    learner.history = [
        Score(0, 1, 9).metrics(PROMISE)
        | {"policy/in_use": 0, "policy/promise_steps": 10, "budget/high_steps": 0, "budget/target_samples": 0}
    ]
    assert Promotion(learner).earlier == {0: champion}
    learner.experience.changes = [50]
    assert not Promotion(learner).earlier and SURPRISE not in learner.metrics


def test_the_first_real_episode_follows_a_batch_of_sources():
    task = line_task(low=None, sources=[logs(Line(), 200)])
    steps = quick(mftorch.IWFQI, task, epsilon=0.0, iterations=12, fill=0).learn(episodes=2).target
    far = np.abs(steps.states[:, 0] - 0.5) > 0.25
    assert far.sum() > 3 and np.array_equal(steps.actions[far], steps.states[far, 0] < 0.5)


def pi_logs():
    integral = np.zeros(30)

    def pi(episode, state):
        integral[episode] -= 0.3 * state[0]
        return np.float32(integral[episode] - state)

    return played(Slider(noise=0.005), pi, 30)


def test_a_controllers_actions_move_to_the_grid_and_their_outcomes_with_them():
    given, levels = pi_logs(), np.linspace(-2, 2, 5)
    gaps = np.abs(given.actions - given.actions.round())
    with pytest.warns(MftorchWarning, match=f"by {gaps.max():.3g} at most.*leaving out action_levels") as warned:
        steps = Task(Slider(), target=given, action_levels=5).target
    assert len(warned) == 1 and steps.last.sum() == 30
    assert np.array_equal(levels[steps.actions], given.actions.round()[:, 0])
    expected = steps.states[:, 0] + 0.5 * levels[steps.actions]
    assert np.std(steps.next_states[:, 0] - expected) < 0.01 < 0.1 < np.std(given.next_observations[:, 0] - expected)


def test_sources_and_observed_steps_may_be_off_the_grid_too():
    with pytest.warns(MftorchWarning, match="off the grid") as warned:
        task = Task(Slider(), sources=[pi_logs()], action_levels=5, reward=lambda _, action, __: action[0])
        learner = mftorch.FQI(task).observe(pi_logs())
    assert len(warned) == 2 and np.array_equal(learner.target.rewards, learner.target.actions - 2)


@pytest.mark.parametrize(
    ("space", "levels", "action"),
    [(spaces.Box(-2, 2, ()), 5, 2.1), (spaces.Box(0, 4, (), int), 3, 1.5), (spaces.Discrete(3), None, 0.5)],
)
def test_an_action_outside_its_space_is_refused(space, levels, action):
    step = mftorch.Transitions([[0.0]], [action], [0.0], [[0.0]], [False])
    with pytest.raises(InputError, match=f"The action {action} in row 0 is not"):
        Task(target=step, action_space=space, action_levels=levels)


def test_mc_explores_afresh_for_a_few_steps_after_a_change():
    learner = quick(mftorch.MC, Task(Rewired(60), gamma=0.8), round_episodes=6, epsilon=0.5, iterations=4)
    with pytest.warns(MftorchWarning, match="before step 60"):
        chances = learner.learn(episodes=18).target.behaviour.max(1)
    assert np.array_equal(np.flatnonzero(chances == 0.5), np.r_[:60, 120:160])

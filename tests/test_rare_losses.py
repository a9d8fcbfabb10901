"""With an exact simulator, real steps must not make a policy worse, whatever they happen to show."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from worlds import Chain, Counted, quick

import mftorch

pytestmark = pytest.mark.filterwarnings("error::mftorch.MftorchWarning")
BOTH = [mftorch.MFMC, mftorch.IWFQI]


class Gamble(Counted):
    """Action 0 pays 0.5. Action 1 pays 1, but with this `chance` it loses 200. The state is of no account."""

    limit, action_space = 20, spaces.Discrete(2)

    def __init__(self, discrete, chance=0.02):
        self.discrete, self.chance = discrete, chance
        self.observation_space = spaces.Discrete(5) if discrete else spaces.Box(-1, 1, (1,), float)
        self.points = np.arange(5) if discrete else np.linspace(-0.9, 0.9, 50)[:, None]

    def start(self):
        return int(self.np_random.integers(5)) if self.discrete else self.np_random.uniform(-1, 1, 1)

    def move(self, state, action):
        lost = action == 1 and self.np_random.random() < self.chance
        return self.start(), -200.0 if lost else 0.5 + 0.5 * action, False


def lucky_steps(discrete, count):
    """Real steps that happen to show no loss, as most short runs do."""
    env, rows = Gamble(discrete, chance=0), []
    state = env.reset(seed=0)[0]
    for number in range(count):
        following, reward, *_ = env.step(action := int(number % 4 > 0))
        rows.append((state, action, reward, state := following, False))
    return mftorch.Transitions(*map(list, zip(*rows, strict=True)))


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("kind", BOTH)
def test_real_steps_that_miss_a_rare_loss_do_not_hide_it(kind, discrete):
    task = mftorch.Task(Gamble(discrete), lambda: Gamble(discrete), target=lucky_steps(discrete, 60), gamma=0.8)
    learner = quick(kind, task, solver="table" if discrete else "q_lambda", low_steps=40_000).fit()
    assert not learner.predict(Gamble(discrete).points).any()
    assert learner.set_aside == []


def test_enough_real_steps_do_overrule_a_loss_that_only_the_simulator_has():
    task = mftorch.Task(Gamble(True, 0), Gamble(True), target=lucky_steps(True, 6000), gamma=0.8)
    assert mftorch.IWFQI(task, low_steps=10_000).fit().predict(np.arange(5)).all()


def test_a_pilot_names_a_rare_loss_that_the_simulator_lacks():
    learner = quick(mftorch.MFMC, mftorch.Task(Gamble(False), Gamble(False, 0), gamma=0.8))
    found = mftorch.pilot(learner).findings[0]
    assert (learner.target.rewards == -200).any()
    assert [difference.outcome for difference in found.differences] == ["reward"]
    assert "no difference" not in found.verdict


class Generated(Chain):
    """A random process of 4 places and 3 actions, in which the best-paying action of each place may lose 60 at times.

    With a `deadline` the state also shows the time, and with a `delay` the action that is about to take effect.
    """

    def __init__(self, number, deadline, delay):
        rng, limit = np.random.default_rng(number), 6 if deadline else 12
        moves, pay = rng.dirichlet(np.full(4, 0.4), (4, 3)), rng.random((4, 3))
        risk = 0.03 * (pay == pay.max(1, keepdims=True)) * (rng.random((4, 1)) < 0.7)
        self.shape = (4, 3 if delay else 1, limit + 1 if deadline else 1)
        count, self.deadline = np.prod(self.shape), deadline
        table, self.pay, self.risk = np.zeros((*self.shape, 3, *self.shape)), *np.zeros((2, *self.shape, 3))
        for place, pending, time, action in np.ndindex(*self.shape, 3):
            here, acting = (place, pending, time, action), pending if delay else action
            table[here][:, action * delay, min(time + 1, self.shape[2] - 1)] = moves[place, acting]
            self.pay[here], self.risk[here] = pay[place, acting], risk[place, acting]
        super().__init__(table.reshape(count, 3, count), (self.pay - 60 * self.risk).reshape(count, 3), limit)
        self.observation_space = spaces.MultiDiscrete(self.shape)

    def start(self):
        return np.array([self.np_random.integers(4), 0, 0])

    def move(self, state, action):
        following = super().move(np.ravel_multi_index(state, self.shape), action)[0]
        lost = self.np_random.random() < self.risk[(*state, action)]
        return np.array(np.unravel_index(following, self.shape)), self.pay[(*state, action)] - 60 * lost, False

    def regret(self, learner):
        """By dynamic programming, from the starts. Where no clock is shown, the process goes on for ever."""
        taken = learner.predict(np.array(list(np.ndindex(*self.shape))))
        best, own, rows = *np.zeros((2, len(taken))), np.arange(len(taken))
        for _ in range(self.limit if self.deadline else 100):
            best = (self.rewards + 0.9 * self.moves @ best).max(1)
            own = (self.rewards + 0.9 * self.moves @ own)[rows, taken]
        return (best - own).reshape(self.shape)[:, 0, 0].mean()


@pytest.mark.parametrize("kind", BOTH)
def test_with_an_exact_simulator_real_steps_do_no_harm_on_generated_tasks(kind):
    regrets = []
    for number in range(8):
        high, low = (Generated(number, number % 2, number % 3 == 0) for _ in range(2))
        learner = kind(mftorch.Task(high, low, gamma=0.9), seed=number, low_steps=6000, round_episodes=4).fit()
        regrets.append([high.regret(learner), *(high.regret(learner.learn(episodes)) for episodes in (2, 4))])
    before, *later = np.array(regrets).T
    assert np.median(before) < 0.3
    for after in later:
        assert (after - before).max() < 0.5  # one ruinous choice costs about 4
        assert not stats.ttest_rel(after, before + 1e-9, alternative="greater").pvalue < 0.05

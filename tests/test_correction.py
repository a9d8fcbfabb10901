"""The model of what a simulator misses, and the choice between a new policy and a tested one."""

import numpy as np
import pytest
import torch
from worlds import Line, quick

import mftorch
from mftorch.data.samples import Samples
from mftorch.learners.promotion import IN_USE, PAID, PROMISED, Score, surprise
from mftorch.models.uncertain import UncertainRegression, folds_of
from mftorch.transfer.pairing import INCREDIBLE
from mftorch.transfer.stretches import cut
from mftorch.worlds.world import Repaid


@pytest.mark.parametrize("outputs", [1, 9])
def test_the_regression_finds_a_kink_and_where_its_errors_are_large(outputs):
    def at(places):
        return np.c_[places, np.zeros((len(places), outputs))]

    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (600, 1))
    y = np.abs(x) + np.where(x > 0, 0.3, 0.03) * rng.normal(size=(len(x), outputs))
    model = UncertainRegression(at(x), y, np.ones_like(y), folds_of(len(x)), rng, torch.device("cpu"))
    model.model_errors(rng)
    assert model(at([-1.5, 0.0, 1.0]))[:, 0] == pytest.approx([1.5, 0, 1], abs=0.15)
    calm, rough = (model(at([place] * 2000), model.luck(2000, rng)).std() for place in (-1.0, 1.0))
    assert calm < 0.06 and rough == pytest.approx(0.3, rel=0.25)
    model.model_errors(rng, known=np.array([1.0]))
    assert model(at([1.0] * 2000), model.luck(2000, rng)).std() < 0.1


def test_stretches_end_with_their_episodes():
    last, none = np.isin(np.arange(7), [4, 6]), np.zeros((7, 1))
    steps = Samples(none, np.zeros(7, int), none[:, 0], none, none[:, 0], last)
    assert cut(steps, 3).tolist() == [[0, 1, 2], [3, 4, -1], [5, 6, -1]]


def corrected(real, low, episodes):
    learner = quick(mftorch.MFMC, mftorch.Task(real, low, gamma=0.8))
    learner.prepare()
    rng = np.random.default_rng(0)
    learner.experience.extend(learner.task.high.episodes(learner.domain.uniform, episodes, rng))
    return learner, learner.transfer.fit(learner.target, rng)


def test_the_corrected_world_has_the_real_push_and_only_the_noise_that_the_simulator_lacks():
    _, problem = corrected(Line(push=0.1, noise=0.05), Line(push=0.2, noise=0.03), 40)
    world, rng, lanes = problem.world, np.random.default_rng(0), np.arange(64)
    moves = []
    for _ in range(20):
        world.reset(lanes, rng)
        moves += [world.step(lanes, np.zeros((64, 1)), np.ones(64, int), rng).next_states]
    assert np.mean(moves) == pytest.approx(0.1, abs=0.015) and np.std(moves) == pytest.approx(0.05, rel=0.15)


def test_a_correction_that_follows_the_real_steps_no_better_is_left_out(monkeypatch):
    monkeypatch.setattr(UncertainRegression, "left_out", lambda _, inputs, folds: np.full((len(inputs), 2), 0.3))
    learner, problem = corrected(Line(push=0.15), Line(push=0.2), 10)
    assert not problem.move.gap.kept[1]
    assert (
        learner.metrics["correction/simulator_1/error_after"] > learner.metrics["correction/simulator_1/error_before"]
    )


def test_a_local_cost_is_not_spread_over_states_that_were_never_seen():
    class Pit(Line):
        def start(self):
            return self.observe(self.np_random.uniform(0.5, 0.9))

        def move(self, state, action):
            following, reward, ended = super().move(state, action)
            return following, reward - 5 * np.exp(-(((state[0] - 0.9) / 0.1) ** 2)), ended

    learner, problem = corrected(Pit(push=0.01, noise=0), Line(push=0.01, noise=0), 6)
    steps = learner.lows[0].sample(np.array([[-0.9], [0.85]]), np.zeros(2, int), np.random.default_rng(0))
    assert problem.move(steps).rewards - steps.rewards == pytest.approx([0, -5 * np.exp(-0.25)], abs=0.5)


def test_a_surprise_is_what_luck_does_not_explain():
    expected = Score(100, 6, 36)  # with 9 real episodes, the difference has the variance 36 / 9 + 1
    assert surprise(Score(96, 1, 9), expected) == 0
    assert surprise(Score(90, 1, 9), expected) == pytest.approx(-10 * (1 - 4 * 5 / 100))


class Fooled(mftorch.MFMC):
    """After its first solve, its world pays for running from the goal."""

    def solve(self, problem, rng):
        if self.history:
            problem.world, problem.name = Repaid(problem.world, lambda steps: -steps.next_states[:, 0] - 1), None
        return super().solve(problem, rng)


def test_a_tested_policy_stays_in_use_while_the_model_misjudges_it(tmp_path):
    real = Line()
    task = mftorch.Task(real, Line, gamma=0.8, horizon=10)
    learner = Fooled(task, mftorch.Network(width=16), solver="q_lambda", low_steps=20_000, round_episodes=5)
    learner.learn(episodes=5)
    row = learner.history[-1]
    assert row[PAID] == pytest.approx(learner.task.scores(learner.target).mean())
    assert row[PROMISED] == pytest.approx(row[PAID], abs=1.5)
    assert row[IN_USE] == 0 and learner.predict([0.0]) == 1
    assert learner.collecting()(np.zeros((1, 1))).argmax() == 0
    learner.save(tmp_path / "saved.pt")
    again = mftorch.load(tmp_path / "saved.pt", task, learner=Fooled).learn(episodes=5)
    assert again.history[-1][PAID] < -8 and again.history[-1][IN_USE] == 0 and again.predict([0.0]) == 1


class Dreaming(mftorch.MFMC):
    """After its first solve, it plays in a stand-in for the simulator that pays richly for running from the goal."""

    def solve(self, problem, rng):
        if len(self.history) == 1:
            problem.world = Repaid(problem.world, lambda steps: -100 * steps.next_states[:, 0])
            problem.name, problem.imitation = None, True
        return super().solve(problem, rng)


def test_a_stand_in_that_promises_the_impossible_is_dropped_with_its_policy():
    task = mftorch.Task(Line(), Line, gamma=0.8, horizon=10)
    learner = Dreaming(task, mftorch.Network(width=16), solver="q_lambda", low_steps=20_000, round_episodes=5)
    learner.learn(episodes=5)
    assert [INCREDIBLE in row for row in learner.history] == [False, True]
    assert learner.predict([0.0]) == 1 and learner.collecting()(np.zeros((1, 1))).argmax() == 1

"""Screening, the emulator, trials, and the network's steps and single states."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from worlds import Line, logs

import mftorch
from mftorch.data.samples import Samples
from mftorch.estimators.screening import contradictions
from mftorch.models.adam import Adam
from mftorch.models.emulator import Emulator
from mftorch.models.gps.outcomes import TargetModel
from mftorch.models.termination import Termination
from mftorch.solvers.bellman import PESSIMISTIC, PLAIN, epsilon_soft
from mftorch.solvers.model_rollouts import PolicySelection, with_each_action


@pytest.mark.parametrize(
    ("cheap", "expected"),
    [
        ({}, [False, False]),
        ({"pay": 5, "push": 3, "drift": -1, "bonus": 50}, [False, False]),
        ({"pay": -1}, [True, False]),
        ({"push": -1}, [False, True]),
        ({"pay": 0, "push": 0, "drift": 0, "noise": 9}, [True, True]),
    ],
    ids=["the same", "wrong but correctable", "reversed rewards", "reversed actions", "noise"],
)
@pytest.mark.parametrize("seed", range(5))
def test_screening_names_what_is_reversed_or_noise(cheap, expected, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=60)
    actions = (x + rng.normal(size=60) > 0).astype(int)  # the policy depends on the state

    def means(pay=1, push=1, drift=1, bonus=0, noise=0):
        rewards = np.tile(bonus + pay * (x[:, None] - 3), 2)
        return np.dstack([rewards, drift * x[:, None] + push * np.array([-0.3, 0.3])])

    real = means()[range(60), actions] + rng.normal(0, 0.1, (60, 2))
    noise = np.full(2, cheap.get("noise", 0.01))
    variance = means(**cheap).var((0, 1)) + noise
    assert contradictions(real, x[:, None], actions, means(**cheap), noise, variance).tolist() == expected


def test_slipping_averages_over_the_legal_actions():
    values = torch.tensor([[4.0, 0.0, -torch.inf], [3.0, 0.0, 0.0]])
    assert epsilon_soft(values, 0.5).tolist() == [[3, 1, -torch.inf], [2, 0.5, 0.5]]


def test_each_state_gets_its_legal_actions_and_at_most_eight():
    legal = np.array([np.arange(12) < 2, np.arange(12) > 0])
    states, actions = with_each_action(np.array([[0.0], [1.0]]), legal, np.random.default_rng(0))
    assert sorted(actions[states[:, 0] == 0]) == [0, 1]
    assert len(set(actions[states[:, 0] == 1]) - {0}) == 8 == len(actions) - 2


@pytest.mark.parametrize(("risk", "winner"), [(0.0, 1), (0.9, 1), (1.1, 0)])
def test_a_trial_wants_a_lead_beyond_the_further_risk(risk, winner):
    def step(states, actions):
        return Samples.independent(states, actions, actions.astype(float), states, np.zeros(len(states)))

    policies = [lambda states, action=action: np.eye(2)[[action] * len(states)] for action in (0, 1)]
    trial = PolicySelection(step, lambda states, actions: risk * actions, [np.zeros((1, 1))], 0.9, 5)
    assert trial.winner(policies, np.random.default_rng(0)) == winner
    assert trial.winner(policies[:1] * 2, np.random.default_rng(0)) == 0


def emulator_of(states, next_states, terminated):
    """One action that pays the first column."""
    given = mftorch.Transitions(states, np.zeros(len(states), int), states[:, 0], next_states, terminated)
    learner, rng = mftorch.FQI(mftorch.Task(target=given)), np.random.default_rng(0)
    samples = learner.target
    model = TargetModel(learner.transfer.step_space(samples), samples, rng)
    ends = Termination(samples, model.space.scaling, rng, learner.device)
    return Emulator(samples, np.ones(len(samples)), model.forecast(samples), model, ends, rng)


def test_an_emulator_keeps_the_noise_and_random_endings_and_refuses_to_go_far():
    rng = np.random.default_rng(0)
    states, asked = rng.uniform(-1, 1, (2, 1500, 2))
    emulator = emulator_of(states, 0.5 * states + rng.choice([-0.1, 0.1], states.shape), rng.random(1500) < 0.1)
    steps = emulator.step(asked, np.zeros(1500, int))
    assert np.abs(np.abs(steps.next_states - 0.5 * asked) - 0.1).max() < 0.02
    assert np.abs(steps.rewards - asked[:, 0])[steps.terminated == 0].max() < 0.02
    assert steps.terminated.mean() == pytest.approx(0.1, abs=0.03)
    assert len(emulator.synthetic(np.array([[0.0, 0.0], [0.0, 3.0]]), np.zeros(2, int)).samples) == 1


def test_an_emulator_ends_episodes_only_near_the_endings_seen():
    """Paths that head north end in a goal at x = 0. Nothing says that the whole north ends them."""
    rng = np.random.default_rng(0)
    states = np.r_[rng.uniform([-0.1, 0], [0.1, 1], (300, 2)), rng.uniform([-2, 0], [2, 0.5], (300, 2))]
    moved = states + np.array([0, 0.1])
    emulator = emulator_of(states, moved, moved[:, 1] > 1)
    steps = emulator.step(np.array([[0, 0.96], [0, 0.7], [1.5, 0.96]]), np.zeros(3, int))
    assert steps.terminated.tolist() == [1, 0, 0]


@pytest.mark.parametrize("rule", [PLAIN, PESSIMISTIC])
@pytest.mark.parametrize("steps", [0, 20])
def test_one_state_has_the_values_that_it_has_in_a_batch(rule, steps):
    task = mftorch.Task(target=logs(Line(), 600), gamma=0.8)
    learner = mftorch.FQI(task, mftorch.Network(steps=steps))
    values, _ = learner.solver.equation(learner.target, np.ones(600), np.random.default_rng(0)).solve(rule)
    states = np.linspace(-4, 4, 201)[:, None]  # most lie beyond the data, where the guards act
    np.testing.assert_allclose(np.concatenate([values(state[None]) for state in states]), values(states), atol=1e-3)
    assert values.ranking(states).argmax(1).tolist() == values(states).argmax(1).tolist()


def test_synthetic_samples_keep_rare_outcomes():
    rng = np.random.default_rng(0)
    states, asked = rng.uniform(-1, 1, (2, 2000, 2))
    emulator = emulator_of(states, 0.5 * states - (rng.random((2000, 1)) < 0.1), np.zeros(2000))
    synthetic, weights, _ = emulator.synthetic(asked, np.zeros(2000, int))
    fell = synthetic.next_states[:, 0] - 0.5 * synthetic.states[:, 0] < -0.5
    assert np.average(fell, weights=weights) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps_are_those_of_pytorchs_adam_in_any_memory_layout(layout):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=layout)
    ours = nn.Sequential(body, nn.Linear(16, 2))
    theirs, inputs, goals = deepcopy(ours), torch.randn(32, 48), torch.randn(32, 2)
    fused, adam = Adam(ours.parameters()), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(3):
        fused.minimise((ours(inputs) - goals).square().mean(), 0.01)
        adam.zero_grad()
        (theirs(inputs) - goals).square().mean().backward()
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

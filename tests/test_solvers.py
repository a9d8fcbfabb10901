"""The solvers that train on fresh rollouts, and their budget."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from worlds import Line, quick, slippery

import mftorch
from mftorch import InputError
from mftorch.experiments import run
from mftorch.models.q.layers import Scale
from mftorch.solvers.choice import SECONDS, Cost, choose
from mftorch.solvers.progress import Progress
from mftorch.solvers.q_lambda import QLambda
from mftorch.solvers.schedule import Schedule
from mftorch.worlds.rollouts import Lanes, scores
from mftorch.worlds.simulated import CopiesWorld

POINTS = np.linspace(-1, 1, 9)[:, None]


def line(**changes):
    return mftorch.Task(**{"high": Line(), "low": Line, "gamma": 0.8} | changes)


def playing(kind=mftorch.MFMC, task=None, **settings):
    return kind(task or line(), mftorch.Network(width=16), **{"solver": "q_lambda", "low_steps": 40_000} | settings)


@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_fresh_rollouts_give_the_values_of_dynamic_programming(kind):
    task = mftorch.Task(slippery(0.9), lambda: slippery(0.9), gamma=0.8)
    learner = playing(kind, task, low_steps=80_000).fit()
    np.testing.assert_allclose(learner.q_values([0, 1, 2]), slippery(0.9).optimal_values(), atol=0.25)
    assert task.high.env.steps == 0 and learner.ledger.low_steps <= 81_000


@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_a_solver_that_plays_follows_the_real_system_where_the_simulator_is_off(kind):
    high = Line(goal=0.0)
    learner = playing(kind, line(high=high), round_episodes=8).fit()
    assert not high.solved_by(learner)
    assert high.solved_by(learner.learn(8))


def test_what_is_asked_for_is_what_runs(capsys):
    task = mftorch.Task(slippery(0.9), slippery(0.9), gamma=0.8)
    assert mftorch.MFMC(task, low_steps=500).fit().chosen()["solver"] == "table"
    assert "the solver is a table" in capsys.readouterr().err
    trained = quick(mftorch.MFMC, task, q=mftorch.Network(steps=5)).fit()
    assert isinstance(trained.values.features.body, torch.nn.Module)
    with pytest.raises(InputError, match="solver=ppo cannot learn a list of actions"):
        mftorch.MFMC(task, solver="ppo").fit()


@pytest.mark.parametrize(("seconds", "solver"), [(2e-5, "q_lambda"), (1e-2, "fitted")])
def test_the_default_budget_suits_the_simulators_cost(seconds, solver):
    learner = mftorch.MFMC(line())
    choice = choose(learner, learner.domain, Cost(seconds, 32), None, None)
    assert choice.solver == solver and choice.steps * seconds < choice.seconds <= SECONDS
    assert f"{choice.steps:,} steps" in choice.announcement


@pytest.mark.parametrize(("score", "stops"), [(lambda steps: min(steps, 300), True), (lambda steps: steps, False)])
def test_a_solve_stops_early_only_once_the_return_has_stopped_improving(score, stops):
    schedule = Schedule(0, 10_000, adaptive=True)
    while schedule.spent < schedule.end:
        schedule.spent += 50
        schedule.note(np.full(3, float(score(schedule.spent))), least=100)
    assert (schedule.total < 1000) == stops and schedule.total > 300


def test_the_recorded_choice_repeats_an_adaptive_solve_exactly(monkeypatch):
    monkeypatch.setattr(QLambda, "least_steps", 3000)
    first = playing(low_steps=None).fit()
    assert first.chosen()["low_steps"] < first.choice.steps
    np.testing.assert_array_equal(playing(**first.chosen()).fit().q_values(POINTS), first.q_values(POINTS))


class Interrupted(Line):
    left = np.inf

    def step(self, action):
        Interrupted.left -= 1
        if Interrupted.left < 0:
            raise KeyboardInterrupt
        return super().step(action)


def test_an_interrupted_solve_goes_on_from_its_last_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_SOLVE_SAVE_SECONDS", {True: 0, False: np.inf})
    monkeypatch.setattr(Interrupted, "left", 33_000)
    with pytest.raises(KeyboardInterrupt):
        mftorch.run(playing(task=line(low=Interrupted)), tmp_path, episodes=0, progress=False)
    Interrupted.left = 20_000  # too few to start again
    summary = mftorch.resume(tmp_path, line(low=Interrupted), progress=False)
    np.testing.assert_array_equal(mftorch.load(tmp_path).q_values(POINTS), playing().fit().q_values(POINTS))
    curve = EventAccumulator(str(tmp_path / "solver")).Reload().Scalars("solver/simulated_return")
    assert len(curve) > 3 and np.all(np.diff([point.step for point in curve]) > 0)
    assert summary["chosen"] == {"solver": "q_lambda", "low_steps": 40_000}
    assert summary["simulated_return"] == pytest.approx(curve[-1].value, abs=0.5)


def test_workers_play_the_solvers_lanes():
    task = line(workers=2)
    assert Line().solved_by(playing(task=task).fit())
    task.close()


def test_some_lanes_are_all_but_greedy_and_only_some_hold_their_random_actions():
    learner, rng = playing(low_steps=10_000).fit(), np.random.default_rng(0)
    learner.solver.begin(range(32))
    actions = np.concatenate([learner.solver._random_actions(rng) for _ in range(40)])
    shares = (actions >= 0).mean(0)
    assert shares.min() < 0.01 and shares.max() > 0.3
    stretches = np.lib.stride_tricks.sliding_window_view(actions, 20, axis=0)
    holds = ((stretches == stretches[..., :1]) & (stretches >= 0)).all(2).any(0)
    assert 0 < holds.sum() <= 8


def test_centring_finds_the_level_of_a_constant_reward():
    scale = Scale(level=0.0, spread=1.0)
    for _ in range(3):
        scale.centre(torch.tensor(2 + 0.9 * scale.level - scale.level), torch.full((4,), 0.9))
    assert scale.level == pytest.approx(2 / (1 - 0.9), rel=1e-4)


def test_twins_meet_the_same_luck_in_every_episode():
    learner = playing(task=mftorch.Task(*[lambda: gym.make("Pendulum-v1", max_episode_steps=7)] * 2), solver="ppo")
    learner.prepare()
    world = CopiesWorld(learner.task.simulators[0], learner.lows[0].probe, None, lambda _: None)
    lanes = Lanes(world, learner.domain, 4, 0.0, np.random.default_rng(0), twins=2)
    states = lanes.run(lambda states: (np.zeros((4, 1)), states[:, :0]), 4 * 30).states.reshape(2, 2, 30, 3)
    np.testing.assert_array_equal(states[0], states[1])
    assert len(np.unique(states[0].reshape(-1, 3), axis=0)) == 60


def test_a_world_refutes_a_worse_policy_unless_its_bias_could_explain_the_loss():
    learner, rng = playing().fit(), np.random.default_rng(0)
    solver, problem = learner.solver, learner.transfer.fit(learner.target, rng)

    def contrary(states):
        return -solver.policy(states)

    assert solver.refutes(contrary, problem, 0.01, rng) and not solver.refutes(contrary, problem, 10.0, rng)
    assert not solver.refutes(solver.policy, problem, 0.0, rng)


def test_the_bar_follows_a_fixed_batch_as_it_is_sampled(monkeypatch):
    shown = []
    monkeypatch.setattr(Progress, "playing", lambda _, title, done, total: shown.append((done, total)))
    quick(mftorch.MFMC, line(), low_steps=2000).fit()
    assert shown == sorted(shown) and len(set(shown)) > 5 and shown[-1][1] == 2000 >= shown[-1][0] > 1800


def test_a_batched_world_scores_the_same_starts_however_many_are_played():
    learner = mftorch.MFMC(mftorch.envs.dam_task())
    world, seen = learner.lows[0].world, []
    for count in (3, 20):
        scores(world, learner.domain, lambda states: seen.append(states) or np.zeros(len(states), int), count, 1, 0)
    assert np.array_equal(seen[0], seen[1][:3])

"""Logs with known equations, and without: a shop that orders 0 to 3 items and sells the next row's demand."""

import csv
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mftorch
from mftorch import InputError, MftorchWarning
from mftorch.cli.main import main
from mftorch.models.q.grid import Grid, GridValues
from mftorch.solvers import grid
from mftorch.transfer import driving
from mftorch.transfer.lending import corrected
from mftorch.worlds.driven import DrivenWorld

GAMMA, MOST = 0.8, 8
CHAIN = np.array([[0.7, 0.2, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]])  # of the demand
STATES = np.indices((MOST + 1, 3)).reshape(2, -1).T.astype(float)


@pytest.fixture(autouse=True)
def small_fits(monkeypatch):
    """The shop is full or empty within a few steps."""
    monkeypatch.setattr("mftorch.tasks.equations._WALK", 10)
    monkeypatch.setattr("mftorch.worlds.driven._WALKED_ROWS", 24)
    monkeypatch.setattr("mftorch.models.support._CENTRES", 100)
    monkeypatch.setattr("mftorch.experiments.operation._CELLS", 10)
    monkeypatch.setattr(grid, "_LEAST_STEPS", 40_000)


def balance(steps):
    return {
        "Stock": np.clip(
            steps["stock"].to_numpy() + steps["action"].to_numpy() - steps["next_demand"].to_numpy(), 0, MOST
        )
    }


def reward(steps):
    return -((steps["next_stock"].to_numpy() - 4) ** 2) - 2.0 * (steps["action"].to_numpy() > 0)


def informed(stock, coming, rng):
    """Operators who know the coming demand, so that the stock hardly moves whatever they order."""
    return coming + (stock < 3)


def at_random(stock, coming, rng):
    return rng.integers(4)


def shop(seed=0, rows=600, operator=informed, loss=0.0, chain=CHAIN):
    rng, stock, demand, table = np.random.default_rng(seed), 4.0, 1, []
    for time in range(rows):
        coming = int(chain[demand].cumsum().searchsorted(rng.random()))
        table.append((time, stock, demand, order := operator(stock, coming, rng)))
        stock, demand = np.clip(stock + order - coming, 0, MOST) * (1 - loss), coming
    return pd.DataFrame(table, columns=["time", "stock", "demand", "order"])


def task(logs=None, **options):
    usual = {"dynamics": balance, "exogenous": "Demand", "reward": reward, "action_levels": [0, 1, 2, 3]}
    columns = {"time": "time", "state": ["stock", "demand"], "action": "order"}
    return mftorch.LogsTask(shop() if logs is None else logs, **columns, gamma=GAMMA, **usual | options)


def true_values(policy=None):
    """(stock, demand, order) by value iteration, of the best orders or of the (stock, demand) `policy`."""
    stock, order, coming = np.indices((MOST + 1, 4, 3))
    after, worth = np.clip(stock + order - coming, 0, MOST), np.zeros((MOST + 1, 3))
    for _ in range(100):
        values = np.einsum("sac,dc->sda", -((after - 4) ** 2) - 2 * (order > 0) + GAMMA * worth[after, coming], CHAIN)
        worth = values.max(2) if policy is None else np.take_along_axis(values, policy[..., None], 2)[..., 0]
    return values


def regret(learner):
    policy = learner.predict(STATES).astype(int).reshape(-1, 3)
    return (true_values().max(2) - np.take_along_axis(true_values(policy), policy[..., None], 2)[..., 0]).mean()


def test_the_values_are_those_of_dynamic_programming_in_states_that_were_never_logged():
    learner = mftorch.FQI(task(shop(rows=3000))).fit()
    assert set(learner.target.states[:, 0]) == {4} and learner.chosen() == {"solver": "grid"}
    assert np.abs(learner.q_values(STATES) / true_values().reshape(-1, 4) - 1).max() < 0.1
    assert regret(learner) < 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda given: mftorch.MC(given),
        lambda given: mftorch.IWFQI(given, solver="q_lambda", low_steps=40_000),
        lambda given: mftorch.PaperFQI(given, mftorch.Trees(trees=3, min_split=60), iterations=6),
    ],
    ids=["mc", "network", "paper"],
)
@pytest.mark.filterwarnings("ignore:The task has no")
def test_other_learners_and_solvers_use_the_equations(make, monkeypatch):
    monkeypatch.setattr(driving, "_BATCH", 6000)
    assert regret(make(task()).fit()) < 2  # the best constant order gives 36


def test_a_step_of_several_rows_holds_the_action_and_keeps_the_clock():
    logs = shop(rows=300).assign(time=pd.date_range("2020-01-01", periods=300, freq="h"), demand=0, order=0, stock=4)
    hourly = lambda steps: steps["time"].dt.hour + 100 * steps["stock"]  # noqa: E731
    given, rng = task(logs, hold=3, season="day", reward=hourly), np.random.default_rng(0)
    world = DrivenWorld(given, rows := given.rows[given.site], np.ones(len(rows)), rng)
    states = np.tile([3.0, 0, 22], (50, 1))
    moves = world.step(np.arange(50), states, np.full(50, 2), rng)
    assert np.allclose(moves.next_states, [8, 0, 1]) and np.allclose(moves.rewards, 22 + 23 + 0 + 100 * (3 + 5 + 7))


def test_a_grid_interpolates_and_wraps_around():
    values = GridValues(
        Grid([np.array([0.0, 10]), np.array([0.0, 12])], np.array([0, 24.0])), np.c_[[0.0, 4, 100, 104]]
    )
    assert values(np.array([[5, 3], [0, 18], [99, 36], [-1, -3.0]]))[:, 0] == pytest.approx([51, 2, 104, 1])


def test_what_the_equations_miss_is_learned_and_a_wrong_unit_is_reported():
    logs = shop(operator=at_random, loss=0.02)
    equations = task(logs).equations
    rows = task(logs).rows["log"]
    assert np.allclose(equations.step(rows, np.zeros((len(rows), 1))).next_states, rows.next_states, atol=2e-3)

    def in_unit(factor):
        return lambda steps: {"stock": steps["stock"] + factor * (balance(steps)["Stock"] - steps["stock"])}

    with pytest.warns(MftorchWarning, match=r"stock is off by .* 50% of its logged change. .* are 2 times"):
        task(shop(operator=at_random), dynamics=in_unit(0.5))
    with pytest.raises(InputError, match=r"contradicts the logs: .* 200% of its logged change"):
        task(shop(operator=at_random), dynamics=in_unit(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamics": lambda steps: {"stock": steps["next_stock"]}}, "dynamics asks for 'next_stock'"),
        ({"dynamics": lambda steps: {"stock": max(steps["stock"], 0)}}, "dynamics raised ValueError.*many steps"),
        ({"dynamics": lambda steps: steps["stock"].to_numpy()}, "must return a dict"),
        ({"dynamics": lambda steps: {"stok": steps["stock"]}}, "Did you mean 'stock'"),
        ({"dynamics": lambda steps: {"stock": 4}}, "599 numbers, one a step"),
        ({"dynamics": lambda steps: balance(steps) | {"demand": steps["demand"]}}, "come from the logs"),
        ({"dynamics": lambda steps: {"stock": np.where(steps["action"] < 3, 4, np.nan)}}, "nan for the action 3"),
        ({"dynamics": lambda steps: {"stock": steps["stock"]}, "exogenous": []}, r"no next value of \['demand'\]"),
        ({"dynamics": "balance"}, "must be a function"),
        ({"exogenous": ["demnad"]}, "Did you mean 'demand'"),
        ({"reward": "order"}, "reward must be a function"),
        ({"controller": lambda observation: observation[5]}, "controller raised IndexError"),
        ({"controller": lambda observation: observation}, "one action for one observation"),
        ({"controller": lambda observation: None}, "controller's action"),
    ],
)
def test_bad_functions_are_named_when_the_task_is_made(options, message):
    with pytest.raises(InputError, match=message):
        task(**options)


def two_sites(weather, other, years=6):
    times = pd.date_range("2000-01-01", f"{1999 + years}-12-31", freq="7D")
    site = pd.DataFrame({"time": times, "stock": 4.0})
    return {
        name: site.assign(demand=x[: len(times)], order=np.roll(x[: len(times)], -1))
        for name, x in (("A", weather), ("B", other))
    }


def test_a_source_is_scaled_under_the_same_weather_and_keeps_its_extremes():
    weather = np.random.default_rng(0).uniform(1, 2, 400) + 3 * (np.arange(400) > 250)
    given = task(
        two_sites(weather, 50 + 10 * weather), target="A", train=[2000, 2001], lend=[2000, 2005], action_levels=[1, 2]
    )
    own, theirs = given.rows["A"], given.rows["B"]
    assert corrected(given.equations.schema, own, theirs).states[:, 1] == pytest.approx(weather[: len(theirs)], rel=0.1)
    assert "lend the inputs of every such year" in str(mftorch.evaluate_replay(mftorch.FQI(given).fit()))


def test_a_source_whose_inputs_behave_otherwise_is_set_aside():
    sticky, restless = 0.01 + 0.97 * np.eye(3), np.full((3, 3), 1 / 3)
    sites = {"A": shop(0, chain=sticky), "B": shop(1, chain=sticky), "C": shop(2, chain=restless)}
    with pytest.warns(MftorchWarning, match="transitions of C"):
        shares = mftorch.IWFQI(task(sites, target="A")).fit().metrics
    assert shares["weights/share/C"] == 0 and shares["weights/share/B"] > 0.4


def test_no_scored_year_is_lent_or_changes_the_policy():
    weather = np.random.default_rng(0).uniform(0, 2, 400)
    sites = two_sites(weather, 2 * weather)
    learner = mftorch.IWFQI(task(sites, target="A", train=[2000, 2001])).fit()
    replay = mftorch.evaluate_replay(learner)
    assert (replay.unit, replay.periods, replay.lent) == ("year", ["2002-01", "2004-01"], 2)
    for site in sites.values():
        site.loc[site["time"].dt.year.isin([2002, 2004]) & site["time"].dt.month.between(2, 11), "demand"] = 9
    again = mftorch.IWFQI(task(sites, target="A", train=[2000, 2001])).fit()
    assert np.array_equal(again.q_values(STATES), learner.q_values(STATES))


class Alternating:
    def reset(self):
        self.count = 0

    def __call__(self, observation):
        self.count += 1
        return 2 * (self.count % 2)


def test_a_replay_gives_the_costs_of_a_loop_by_hand():
    logs = shop(rows=401, operator=at_random, loss=0.02)
    learner = mftorch.FQI(task(logs, train=[0, 199], controller=Alternating())).fit()
    replay = mftorch.evaluate_replay(learner)
    policies = {
        "policy": lambda time, state: learner.predict(state),
        "controller": lambda time, state: 2 * (time % 2 == 0),
        "recorded operation": lambda time, state: logs["order"][time],
    }
    for name, policy in policies.items():
        stock, costs = logs["stock"][200], []
        for time in range(200, 400):
            order = policy(time, [stock, logs["demand"][time]])
            stock = 0.98 * np.clip(stock + order - logs["demand"][time + 1], 0, MOST)
            costs.append((stock - 4) ** 2 + 2 * (order > 0))
        assert replay.costs[name] == pytest.approx(np.reshape(costs, (10, 20)).sum(1), rel=0.01)
    assert "better than the recorded operation" in str(replay)


def rule(observation):
    return 3 if observation[0] < 1 else 1


def fitted(logs, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner = mftorch.FQI(task(logs, dynamics=None, **options), mftorch.Network(steps=0), fill=0).fit()
    return learner, " ".join(str(warning.message) for warning in caught)


def test_confounded_logs_leave_the_controller_in_charge_through_saving_and_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    learner, said = fitted(shop(), controller=rule)
    wanted = [rule(state) for state in STATES]
    assert "acted on inputs that had yet to be logged" in said and learner.predict(STATES).tolist() == wanted
    assert "yet to be logged" in mftorch.evaluate_offline(learner, task(shop(1)).target).refusal
    learner.save(tmp_path / "policy.pt")
    with pytest.raises(InputError, match="Pass controller="):
        mftorch.load(tmp_path / "policy.pt")
    loaded = mftorch.load(tmp_path / "policy.pt", controller=rule)
    assert mftorch.export_onnx(loaded, tmp_path / "policy.onnx") == ["observations", "controller"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observations": STATES, "controller": np.array(wanted, float)})[0].tolist() == wanted


def test_trials_improve_on_the_controller_where_they_were_made_and_the_table_marks_the_rest(tmp_path):
    learner, said = fitted(shop(rows=1500, operator=at_random), controller=rule)
    assert not said and learner.predict([[7, 1], [30, 1]]).tolist() == [0, 1]
    assert mftorch.export_table(learner, tmp_path / "t.csv", {"stock": [7, 30], "demand": 1}) == 1
    assert (tmp_path / "t.csv").read_text() == "stock,demand,action\n7,1,0\n30,1,1\n"
    assert (tmp_path / "t.marked.csv").read_text() == "stock,demand,action\n7,1,0\n30,1,*1\n"


def test_without_a_controller_a_fixed_rule_is_copied():
    learner, said = fitted(shop(operator=lambda stock, coming, rng: 0 if stock > 6 else 2))
    assert "nearly always did the same" in said and learner.predict([[5, 1], [8, 1], [50, 1]]).tolist() == [2, 0, 0]


def test_operators_who_watch_what_the_state_lacks_are_noticed_and_slow_ones_are_not():
    options = {"time": "time", "state": "stock", "action": "order", "reward": reward, "gamma": GAMMA}
    sticky = 0.03 + 0.91 * np.eye(3)
    watching = shop(operator=lambda stock, coming, rng: np.clip(coming + rng.integers(-1, 2), 0, 3), chain=sticky)
    with pytest.warns(MftorchWarning, match="something that the state leaves out"):
        mftorch.FQI(mftorch.LogsTask(watching, **options), mftorch.Network(steps=0), fill=0).fit()
    orders = iter(np.random.default_rng(0).integers(3, size=200).repeat(3))
    assert "cannot show" not in fitted(shop(operator=lambda *_: next(orders)))[1]


def test_compare_replays_every_method_and_keeps_names_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.concat([shop(seed, 200).assign(site=name) for seed, name in enumerate(["A", "=<b>"])]).to_csv("logs.csv")
    options = "files=logs.csv site=site target=A train=[0,99] time=time state=[stock,demand] action=order gamma=0.8"
    options += f" exogenous=[demand] reward={__name__}:reward dynamics={__name__}.balance controller={__name__}.rule"
    line = ["env=logs", *(f"env.{one}" for one in options.split()), "compare.seeds=2", "compare.baselines=[high_only]"]
    monkeypatch.setattr("sys.argv", ["mftorch", "compare", *line, "hydra.sweep.dir=all"])
    main()
    assert "IWFQI is better than the controller" in capsys.readouterr().out
    table = csv.DictReader(Path("all/report/table.csv").read_text().splitlines())
    costs = {row["method"]: float(row["cost"]) for row in table}
    summaries = [json.loads(path.read_text()) for path in Path("all").glob("method=learner*/summary.json")]
    assert list(costs) == ["IWFQI", "high fidelity alone", "recorded operation", "controller"]
    assert costs["IWFQI"] == pytest.approx(-np.mean([summary["eval_return"] for summary in summaries]))
    assert "=&lt;b&gt;" in (page := Path("all/report.html").read_text()) and "<b>" not in page
    assert "'=<b>" in Path("all/report/sources.csv").read_text()

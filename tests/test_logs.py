import random
from datetime import datetime, timedelta

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import mftorch
from mftorch import InputError, MftorchWarning
from mftorch.data.time_series import read_logs
from mftorch.tasks.logs import LogsTask

COLUMNS = {"site": "site", "time": "day", "state": "level", "action": "release", "reward": "pay"}
TWO_SITES = """site,day,level,release,pay
A,1,10,1,-1
B,1,20,2,-2
A,2,11,3,-3
B,2,21,4,-4
A,3,12,5,-5
A,5,13,6,-6
A,6,14,7,-7
"""


@pytest.fixture
def read(tmp_path):
    def run(text, reader=read_logs, **options):
        (tmp_path / "log.csv").write_text(text)
        return reader(tmp_path / "log.csv", **COLUMNS | options)

    return run


def steps(log):
    return np.c_[log.observations, log.actions, log.rewards, log.next_observations].tolist()


def series(times, levels=None):
    rows = (f'A,"{time}",{level},1,0' for time, level in zip(times, levels or range(len(times)), strict=True))
    return "\n".join(["site,day,level,release,pay", *rows])


def test_no_transition_crosses_a_site_or_a_gap(read):
    logs = read(TWO_SITES)
    assert steps(logs["A"]) == [[10, 1, -1, 11], [11, 3, -3, 12], [13, 6, -6, 14]]
    assert steps(logs["B"]) == [[20, 2, -2, 21]]
    assert not logs["A"].terminated.any() and not logs["B"].terminated.any()
    assert logs["A"].episode.tolist() == [0, 0, 1]
    assert "dropped 1 before a gap in time (row 6)" in str(logs)


def test_a_log_that_is_mostly_gaps_keeps_its_true_step(read):
    assert steps(read(series([1, 2, 5, 8, 11, 14]))["A"]) == [[0, 1, 0, 1]]
    assert len(read(series([1, 2, 5, 8, 11, 14]), step=3)["A"]) == 4


def test_a_state_that_results_from_its_rows_action(read):
    assert steps(read(TWO_SITES, state_at="end")["A"]) == [[10, 3, -3, 11], [11, 5, -5, 12], [13, 7, -7, 14]]


def test_declared_markers_drop_only_the_steps_that_need_the_cell(read):
    text = "site,day,level,release,pay\nA,1,1,1,0\nA,2,-999.0,1,0\nA,3,3,1,0\nA,4,4,N/A,0\nA,5,5,1,0\nA,6,6,1,\n"
    logs = read(text + "A,,7,1,0\nA,5,5,1,0\n", missing=["", "n/a", -999])
    assert steps(logs["A"]) == [[3, 1, 0, 4], [5, 1, 0, 6]]
    account = logs.accounts["A"]
    assert {reason: rows.tolist() for reason, rows in account.dropped.items()} == {
        "without a time": [8],
        "repeating another row": [9],
        "at the end of the record": [7],
        "with a missing value": [3, 5],
        "before a row with a missing value": [2],
    }
    assert account.used + sum(map(len, account.dropped.values())) == account.rows == 8
    with pytest.raises(InputError, match=r"log\.csv, row 5, column 'release' holds 'N/A'.*missing"):
        read(text, missing=["", -999])


def test_scaling_binning_and_a_reward_function(read):
    options = {"capacity": {"A": 10, "B": 40}, "scaled": ["level", "Release"], "action_levels": [0, 2, 4]}
    logs = read(TWO_SITES, units_of="A", reward=lambda s: s["action"] + s["release"] * s["next_level"], **options)
    assert steps(logs["B"]) == [[5, 0, 0.5 * 5.25, 5.25]]
    assert logs["A"].actions.tolist() == [0, 2, 4] and logs.accounts["A"].beyond_levels == 1
    shares = read(TWO_SITES, capacity={"level": {"A": 10, "B": 40}, "release": {"A": 1, "B": 8}})
    assert steps(shares["B"]) == [[0.5, 0.25, -2, 0.525]]


def test_held_steps_keep_the_ending_and_account_for_the_rest(read):
    rows = [f"A,{day},{day * 10},{day},{-day},{int(day == 5)}" for day in range(1, 10)]
    logs = read("\n".join(["site,day,level,release,pay,over", *rows]), hold=2, terminated="over")
    assert steps(logs["A"]) == [[20, 2.5, -5, 40], [40, 4.5, -9, 60], [70, 7.5, -15, 90]]
    assert logs["A"].terminated.tolist() == [False, True, False]
    assert "dropped 2 left over from transitions of 2 steps (rows 2, 7)" in str(logs)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%Y%m%d"),
        *("%m/%d/%y", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%M:%S+10:00"),
    ],
)
def test_dates_in_any_spelling_and_order_give_the_day_of_the_year(read, form):
    days = random.Random(0).sample(range(20), 20)
    text = series([(datetime(2017, 12, 22) + timedelta(day)).strftime(form) for day in days], days)
    log = read(text, season="year")["A"]
    assert log.observations[:, 0].tolist() == list(range(19))
    assert np.abs(log.observations[[0, 15], 1] - [356, 6]).max() < 1
    assert np.allclose((log.next_observations - log.observations)[:, 1] % log.periodic["day_of_year"], 1)


def test_months_and_clock_changes_are_no_gaps(read):
    assert len(read(series([f"2021-{month:02}-01" for month in (1, 2, 3, 4, 6, 7)]))["A"]) == 4
    hours = ["2021-10-31T01:00+02:00", "2021-10-31T02:00+02:00", "2021-10-31T02:00+01:00", "2021-10-31T03:00+01:00"]
    log = read(series(hours), season=["day", "week"])["A"]
    assert np.allclose(log.observations[:, 1], [1, 2, 2]) and int(log.observations[0, 2]) == 7


def test_dates_with_two_readings_need_a_format(read):
    text = series(["01/02/2020", "01/03/2020", "01/04/2020"])
    with pytest.raises(InputError, match=r"row 2.*time_format='%d/%m/%Y' or time_format='%m/%d/%Y'"):
        read(text)
    days = read(text, time_format="%m/%d/%Y", season="year")["A"].observations
    assert np.array_equal(
        days, read(series([43832, 43833, 43834]), time_format="excel", season="year")["A"].observations
    )
    assert days[:, 1].round().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TWO_SITES + "A,2,99,3,-3\n", {}, "rows 4 and 9, have the same time but differ in 'level'"),
        (TWO_SITES, {"site": None}, "name the column that tells sites apart"),
        (TWO_SITES.replace("A,5", "a,5"), {}, "only in letter case"),
        (TWO_SITES.replace(",12,", ",1e30,"), {}, r"log\.csv, row 6, column 'level' holds '1e30'"),
        (TWO_SITES, {"state": "levels"}, "Did you mean 'level'"),
        (TWO_SITES, {"season": "year"}, "needs dates"),
        (TWO_SITES, {"capacity": {"A": 1}, "scaled": "level"}, "no entry for the site 'B'"),
        (TWO_SITES, {"capacity": {"A": 1, "B": 2}}, "with scaled"),
        (TWO_SITES, {"reward": lambda s: s["depth"]}, "asks for 'depth'"),
        (TWO_SITES, {"reward": lambda s: s["level"].where(s["level"] != 11)}, "gave nan for .*row 4"),
        (series(["2020-01-01", "2020-01-32", "2020-01-03"]), {}, "row 3, column 'day' holds '2020-01-32'"),
        (series(["2020-01-01", "today"]), {}, "row 3, column 'day' holds 'today'"),
        (series(["2020-01-01T00:00Z", "2020-01-01T01:00"]), {}, "an offset from UTC"),
    ],
)
def test_faults_are_named(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_parquet_frames_and_a_file_a_site_agree_with_csv(tmp_path):
    days = pd.date_range("2020-02-27", periods=5, name="Day")
    frame = pd.DataFrame({"N level": [1, 2, np.nan, 4, 5], "release": 1, "pay": 0.5}, days)
    frame.to_csv(tmp_path / "N.csv")
    frame.to_parquet(tmp_path / "N.parquet")
    options = COLUMNS | {"site": None, "state": "{site} level", "missing": "", "season": "year"}
    found = [read_logs(files, **options)["N"] for files in (tmp_path / "*.csv", tmp_path / "N.parquet", {"N": frame})]
    assert steps(found[0]) == steps(found[1]) == steps(found[2])
    assert found[0].columns == ("level", "day_of_year") and found[0].observations[:, 0].tolist() == [1, 4]


def test_damaged_logs_give_only_clear_errors_and_a_full_account(read):
    rng, refused = random.Random(0), 0
    whole = series([f"2020-01-{day}T00:00+01:00" for day in range(10, 16)])
    for _ in range(150):
        at = rng.randrange(len(whole))
        text = whole[:at] + rng.choice(['"', ",", ";", "\n", "\0", "9", "-", "e99", "/", ""]) + whole[at + 1 :]
        try:
            accounts = read(text, missing="", season="year", action_levels=3).accounts.values()
            assert all(a.rows == a.used + sum(map(len, a.dropped.values())) for a in accounts)
        except InputError:
            refused += 1
    assert 50 < refused < 150


def test_a_task_holds_out_what_lies_beyond_the_training_period(read):
    text = series(["2019-12-29", "2019-12-30", "2019-12-31", "2020-01-01", "2020-01-02"])
    task = read(text, LogsTask, train=[None, 2019], season="year", action_levels=[1, 5])
    assert (task.target.states[:, 0].tolist(), task.held_out.states[:, 0].tolist()) == ([0, 1], [3])
    assert task.layout.periods.tolist() == [0, 365.2425] and task.actions.values.tolist() == [1, 5]
    with pytest.raises(InputError, match="target="):
        read(TWO_SITES, LogsTask)


def test_the_reservoir_records_obey_their_mass_balance(public_data):
    names = {"state": "{site}_STORAGE_AF", "action": "{site}_OUTFLOW_CFS"}
    logs = read_logs(
        public_data / "reservoirs" / "*.csv",
        time="datetime",
        extra=["{site}_INFLOW_CFS", "{site}_EVAP_CFS"],
        reward=lambda s: (s["inflow_cfs"] - s["evap_cfs"] - s["outflow_cfs"]) * 1.98347,
        state_at="end",
        missing=99999,
        **names,
    )
    assert {site: len(log) for site, log in logs.items()} == {"FOL": 7304, "ORO": 7301, "SHA": 7304}
    assert (
        np.median(np.abs(logs["SHA"].next_observations[:, 0] - logs["SHA"].observations[:, 0] - logs["SHA"].rewards))
        < 1
    )


def one_state(actions, rewards):
    zeros = np.zeros(len(actions), int)
    return mftorch.Transitions(zeros, actions, rewards, zeros, zeros)


@pytest.mark.parametrize("kind", [mftorch.FQI, mftorch.IWFQI])
def test_a_masked_action_is_neither_chosen_nor_used_in_the_maximum(kind):
    logs = one_state([0, 1, 2] * 20, [1, 2, 50] * 20)
    task = mftorch.Task(target=logs, sources=[logs], gamma=0.5, action_mask=lambda _: [True, True, False])
    learner = kind(task, q=mftorch.Network(steps=0)).fit()
    assert learner.predict(0) == 1
    assert learner.q_values(0) == pytest.approx([3, 4, -np.inf], abs=0.1)


def test_an_action_without_data_is_reported_and_never_chosen():
    task = mftorch.Task(target=one_state([0, 2] * 20, [-5, -3] * 20), sources=[one_state([3] * 20, [-9] * 20)])
    assert task.actions.space == gym.spaces.Discrete(4)
    with pytest.warns(MftorchWarning, match="No data holds the action 1"):
        learner = mftorch.IWFQI(task, q=mftorch.Network(steps=0)).fit()
    assert learner.predict(0) == 2 and learner.q_values(0)[1] == -np.inf


def test_an_action_is_not_preferred_far_from_where_it_was_tried():
    """Action 1 was only tried below 0.3, where its reward rises steeply enough to promise a lot elsewhere."""
    rng = np.random.default_rng(0)
    x = rng.random((600, 1))
    actions = (x[:, 0] < 0.3) & (rng.random(600) < 0.5)
    rewards = np.where(actions, 10 * x[:, 0] - 4, 0) + rng.normal(0, 0.05, 600)
    target, source = (
        mftorch.Transitions(x[rows], actions[rows], rewards[rows], x[rows], np.ones(300))
        for rows in (slice(300), slice(300, None))
    )
    learner = mftorch.IWFQI(mftorch.Task(target=target, sources=[source], gamma=0.5)).fit()
    assert not learner.predict(np.linspace(0.7, 1, 20)[:, None]).any()


def daily(levels):
    days = pd.date_range("2002-09-25", periods=len(levels)).astype(str)
    return pd.DataFrame({"site": "A", "day": days, "level": levels, "release": np.arange(len(levels)) % 2, "pay": 1.0})


@pytest.mark.parametrize("form", ["parquet", "arrow", "arrow engine"])
def test_a_typed_table_gives_what_its_csv_gives(form, tmp_path):
    frame, path = daily(np.float32([10.1, 11.1, 12.1, -999.9, 14.1, 15.1])), tmp_path / "levels.csv"
    frame.to_csv(path, index=False)
    frame.to_parquet(given := tmp_path / "levels.parquet")
    path.write_text(path.read_text() + "A,2002-10-01,---,0,1.0\n")
    if form != "parquet":
        given = {"A": pd.read_csv(path, dtype_backend="pyarrow", engine="pyarrow" if "engine" in form else "c")}
    for source in (path, given):
        read = read_logs(source, **COLUMNS, missing=[-999.9, "---"])["A"]
        assert np.ravel(read.observations).tolist() == [10.1, 11.1, 14.1]


def test_the_day_after_the_training_period_is_held_out():
    columns = {name: value for name, value in COLUMNS.items() if name != "site"}
    task = LogsTask({"A": daily(np.arange(11.0))}, **columns, train=["2002-09-25", "2002-09-30"])
    assert task.target.next_states.max() == 5 and task.held_out.states.min() == 6

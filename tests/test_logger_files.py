"""Logs as loggers, spreadsheets and agencies write them."""

import gzip
import random
from datetime import UTC, date, datetime, time, timedelta
from inspect import signature
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import pytest
import yaml

from mftorch import InputError, read_logs, read_transitions

COLUMNS = {"time": "when", "state": "tank", "action": "pump", "reward": lambda steps: 0 * steps["action"]}
ROWS = ["2019-05-14 09:00,31,4", "2019-05-14 10:00,32,5", "2019-05-14 11:00,33,6"]
STEPS = [[31, 4, 32], [32, 5, 33]]
BERLIN = "Europe/Berlin"


@pytest.fixture
def write(tmp_path):
    def run(*lines, name="log.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes("\r\n".join(lines).encode(encoding))
        return tmp_path / name

    return run


@pytest.fixture
def timed(write):
    """Reads a log with these times, whose tank counts its rows."""

    def run(times, **options):
        return read(write("when;tank;pump", *(f"{when};{row};1" for row, when in enumerate(times))), **options)

    return run


def read(files, **options):
    return read_logs(files, **COLUMNS | options)


def steps(logs, site="log"):
    return np.c_[logs[site].observations[:, 0], logs[site].actions, logs[site].next_observations[:, 0]].tolist()


def starts(logs):
    return [datetime(1970, 1, 1) + timedelta(seconds=start) for start in logs.times["log"][:, 0]]


def dropped(logs, site="log"):
    account = logs.accounts[site]
    assert account.rows == account.used + sum(map(len, account.dropped.values()))
    return {reason: rows.tolist() for reason, rows in account.dropped.items() if "end of the record" not in reason}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_every_option_has_a_key_in_the_config():
    keys = yaml.safe_load((Path(__file__).parents[1] / "conf" / "env" / "logs.yaml").read_text())
    assert signature(read_logs).parameters.keys() - keys.keys() == {"units_of"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_encoding_needs_no_option(write, encoding):
    path = write("Störungen", "when,Füllung m³,pump €", *ROWS, encoding=encoding)
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    for file in (path, path.with_suffix(".csv.gz")):
        assert steps(read(file, state="füllung m³", action="pump €")) == STEPS


def test_a_first_accent_far_down_a_file_is_read(write):
    rows = [f"Bern,{row},1,1" for row in range(25_000)]
    path = write("site,when,tank,pump", *rows, "Genève,1,1,1", "Genève,2,1,1", encoding="cp1252")
    assert list(read(path, site="site")) == ["Bern", "Genève"]


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    rows = [[datetime(2019, 5, 14) + timedelta(hours=row - 1), 31.125 + row, row == 1] for row in range(3)]
    table = [["Pump house"], [], [None, "When", "Tank", "Pump"], [None, None, "m", "-"], *([None, *r] for r in rows)]
    logs = read(workbook(tmp_path / "log.xlsx", notes=[["Checked"]], data=table))
    assert steps(logs) == [[31.125, 0, 32.125], [32.125, 1, 33.125]]
    assert starts(logs) == [row[0] for row in rows[:2]] and dropped(logs) == {"of units or formats": [4]}
    (tmp_path / "~$log.xlsx").write_text("open in Excel")
    assert list(read(tmp_path)) == ["log"]

    path = workbook(tmp_path / "log.xlsx", east=table, west=[*table, [None, rows[0][0], "dry", True]])
    assert len(read(path, sheet="east")["log"]) == 2
    for sheet, message in [(None, "'east', 'west'.*sheet="), ("west", "row 8, column 'tank'"), ("north", "north")]:
        with pytest.raises(InputError, match=message):
            read(path, sheet=sheet)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"Cannot read .*log\.xlsx"):
        read(path)


def test_transitions_in_a_workbook(tmp_path):
    rows = [["x", "action", "reward", "next_x", "terminated"], [0.5, 2, -999, 1234.567, True]]
    found = read_transitions(workbook(tmp_path / "steps.xlsx", steps=rows))
    assert (found.rewards.tolist(), found.next_observations.tolist()) == ([-999], [[1234.567]])


@pytest.mark.parametrize(
    ("head", "units"),
    [
        (["# provisional", "#", "when,tank,pump", "16d,12n,12n"], [4]),
        (['"TOA5","Well","CR300"', '"WHEN","tank","pump"', '"TS","m^3","1/s"', '"","Smp","Avg"'], [3, 4]),
        (["when,tank,pump", "yyyy-mm-dd hh:mm,1000 m3,[%]"], [2]),
    ],
)
def test_rows_of_units_are_in_the_account(write, head, units):
    logs = read(write(*head, *ROWS))
    assert steps(logs) == STEPS and dropped(logs) == {"of units or formats": units}


def test_a_bad_first_row_is_not_taken_for_units(write):
    with pytest.raises(InputError, match="row 2, column 'tank' holds 'err'"):
        read(write("when,tank,pump", "14 May 2019 08:00,err,err", "14 May 2019 09:00,1,1"))


def test_switches_are_numbers_unless_they_stand_among_set_points(write):
    assert steps(read(write("when,tank,pump", "1,7,ON", "2,8,off", "3,9,On"))) == [[7, 1, 8], [8, 0, 9]]
    with pytest.raises(InputError, match="row 3, column 'pump' holds 'Off'"):
        read(write("when,tank,pump", "1,7,21.5", "2,8,Off", "3,9,22"))


@pytest.mark.parametrize("marker", [-9999, -999.9, 99999, -99, 9999, -32768])
def test_an_undeclared_marker_is_named_with_its_fix(write, marker):
    path = write("when,tank,pump", "1,400,1", "2,2500,1", f"3,{marker},1", "4,-3,1")
    with pytest.raises(InputError, match=rf"row 4, column 'tank'.*missing=\[{marker}\]"):
        read(path)
    assert steps(read(path, missing=[marker])) == [[400, 1, 2500]]
    assert len(read(path, genuine=[marker])["log"]) == 3


def test_nines_among_like_values_are_measurements(write):
    assert steps(read(write("when,tank,pump", "1,999.9,99", "2,1013,0"))) == [[999.9, 99, 1013]]


def test_a_marker_among_the_states_of_transitions(write):
    path = write("x,action,reward,next_x,terminated", "3,0,1,4,0", "4,0,1,-9999,0")
    with pytest.raises(InputError, match=r"row 3, column 'next_x'.*genuine=\[-9999\]"):
        read_transitions(path)
    assert read_transitions(path, genuine=[-9999]).next_observations.min() == -9999


def test_an_unnamed_first_column_can_be_the_time(write):
    path = write(",tank,pump", *ROWS)
    for source in (path, pd.read_csv(path, index_col=0, parse_dates=True)):
        assert steps(read(source, time="")) == STEPS
    with pytest.raises(InputError, match="first column has no name; give ''"):
        read(path)
    with pytest.raises(InputError, match="no unnamed first column"):
        read(write("when,,tank,pump", "1,1,1,1"), time="")


@pytest.mark.parametrize(
    "form",
    [
        *("%d-%b-%y %I:%M:%S %p", "%m/%d/%Y %I:%M %p", "%Y%m%d %H%M", "%Y%m%dT%H%M%S", "%Y%m%d%H%M", "%d%b%Y %H:%M"),
        *("%A, %B %d, %Y %H:%M", "%Y/%m/%d %H:%M:%S.%f", "%d.%m.%y, %H:%M", "%Y-%m-%d %I:%M%p", "%Y-%m-%dT%H"),
    ],
)
def test_a_spelling_gives_the_times_that_were_written(timed, form):
    times = [datetime(1968, 12, 30) + timedelta(hours=6 * row) for row in range(12)]
    if "%y" not in form:
        times = [moment.replace(year=moment.year + 100) for moment in times]
    assert starts(timed([moment.strftime(form) for moment in times])) == times[:-1]


def test_years_of_two_digits_lie_in_the_past(timed):
    assert starts(timed(["12/31/99", "1/1/00", "1/2/00"])) == [datetime(1999, 12, 31), datetime(2000, 1, 1)]
    assert starts(timed(["1/2/55", "2/2/55"], time_format="%d/%m/%y")) == [datetime(1955, 2, 1)]
    year = (date.today().year + 1) % 100
    with pytest.raises(InputError, match=r"row 3.*four digits"):
        timed([f"12/31/{year:02}", f"1/1/{year + 1:02}"])


@pytest.mark.parametrize(
    ("times", "form"),
    [
        (["2018-12-31 23:00", "2018-12-31 24:00", "2019-01-01 01:00"], None),
        (["20181231 2300", "20181231 2400", "20190101 0100"], None),
        (["12/31/2018 23:00", "1/1/2019", "1/1/2019 1:00"], None),
        (["31/12/18 23:00", "31/12/18 24:00", "01/01/19 01:00"], "%d/%m/%y %H:%M"),
        (["23h 365 2018 +0100", "00h 001 2019 +0100", "01h 001 2019 +0100"], "%Hh %j %Y %z"),
    ],
)
def test_midnight_however_it_is_written(timed, times, form):
    assert starts(timed(times, time_format=form)) == [datetime(2018, 12, 31, 23), datetime(2019, 1, 1)]


@pytest.mark.parametrize(
    "times",
    [
        ["2019-01-01 23:00", "2019-01-01 24:30"],
        ["1/13/2019 1:00 PM", "1/13/2019 14:00 AM"],
        ["13/1/2019", "1/14/2019"],
        ["13/1/2019", "1/2019"],
        ["2019-01-01 01:00 CET", "2019-01-01 02:00 XYZ"],
    ],
)
def test_a_time_unlike_the_others_is_named(timed, times):
    with pytest.raises(InputError, match=f"row 3, column 'when' holds '{times[1]}'"):
        timed(times)


@pytest.mark.parametrize("clocks", [("23:00", "24:00", "1:00"), ("23", "24", "1"), ("2300", "2400", "100")])
def test_a_date_and_a_clock_in_two_columns(write, clocks):
    days = ("30.04.2019", "30.04.2019", "01.05.2019")
    path = write("Day,Clock,tank,pump", *(f"{days[row]},{clocks[row]},{row},1" for row in range(3)))
    assert starts(read(path, time=["day", "clock"])) == [datetime(2019, 4, 30, 23), datetime(2019, 5, 1)]
    with pytest.raises(InputError, match=r"time=\[date, clock\]"):
        read(path, time="day")


def test_a_date_and_a_clock_as_a_workbook_stores_them(tmp_path):
    rows = [["day", "clock", "tank", "pump"], *([datetime(2019, 5, 14), time(9, row), row, 1] for row in (0, 15))]
    logs = read(workbook(tmp_path / "log.xlsx", data=rows), time=["day", "clock"])
    assert starts(logs) == [datetime(2019, 5, 14, 9)]


def night(zone, day, minutes=60, count=12):
    """Evenly spaced local times from the evening before a day on which the clocks change."""
    first = (datetime.fromisoformat(day) - timedelta(hours=1)).replace(tzinfo=ZoneInfo(zone)).astimezone(UTC)
    return [(first + timedelta(minutes=minutes * row)).astimezone(ZoneInfo(zone)) for row in range(count)]


@pytest.mark.parametrize(
    ("zone", "day", "given"),
    [
        ("America/Chicago", "2019-03-10", False),
        ("America/Los_Angeles", "2019-11-03", False),
        (BERLIN, "2019-10-27", False),
        ("Europe/Dublin", "2019-10-27", True),
    ],
)
def test_names_of_zones_keep_the_local_hour_and_the_true_step(timed, zone, day, given):
    times = night(zone, day)
    logs = timed([f"{when:%d-%b-%y %I:%M:%S %p %Z}" for when in times], season="day", time_zone=zone if given else None)
    assert logs["log"].observations.tolist() == [[row, when.hour] for row, when in enumerate(times[:-1])]


@pytest.mark.parametrize("day", ["2019-03-31", "2019-10-27"])
@pytest.mark.parametrize("minutes", [20, 60])
@pytest.mark.parametrize("order", [1, -1])
def test_a_time_zone_places_the_local_times_of_each_site(write, day, minutes, order):
    times = night(BERLIN, day, minutes, 20)
    rows = [f"{site},{when:%Y-%m-%d %H:%M},{row},1" for row, when in enumerate(times) for site in "AB"]
    logs = read(write("site,when,tank,pump", *rows[::order]), site="site", time_zone=BERLIN)
    assert steps(logs, "A") == steps(logs, "B") == [[row, 1, row + 1] for row in range(19)]


def test_an_hour_that_cannot_be_placed_is_dropped_or_named(timed):
    def hours(day, *numbers):
        return [f"2019-{day} {hour:02}:00" for hour in numbers]

    logs = timed(hours("10-27", 0, 1, 2, 3, 4), time_zone=BERLIN)
    assert steps(logs) == [[0, 1, 1], [3, 1, 4]] and dropped(logs)["in an hour that the clocks show twice"] == [4]
    assert len(timed(hours("10-27", 0, 2, 3, 1, 2, 4), time_zone=BERLIN)["log"]) == 2
    with pytest.raises(InputError, match=r"rows 3 and 4.*time_zone"):
        timed(hours("10-27", 1, 2, 2, 3))
    with pytest.raises(InputError, match=r"row 3.*exists in Europe/Berlin"):
        timed(hours("03-31", 1, 2, 3), time_zone=BERLIN)
    with pytest.raises(InputError, match="Did you mean 'Europe/Berlin'"):
        timed(hours("03-31", 0, 1), time_zone="Europe/Berln")


def test_a_time_zone_gives_utc_its_local_clock(timed):
    assert starts(timed(["2019-07-01T10:00Z", "2019-07-01T11:00Z"], time_zone=BERLIN)) == [datetime(2019, 7, 1, 12)]
    assert starts(timed([0, 60], time_format="unix", time_zone=BERLIN)) == [datetime(1970, 1, 1, 1)]


def test_one_value_a_row_gives_what_the_wide_table_gives(write):
    rng = random.Random(0)
    wide = [(site, when, rng.randrange(90), rng.choice(["On", "Off"])) for site in "AB" for when in range(6)]
    long = [
        f"{site},{when},{name},{value}"
        for site, when, tank, pump in wide
        for name, value in [(rng.choice(["TANK", "Tank."]), tank), ("Pump", pump), ("Status", "fine")]
    ]
    rng.shuffle(long)
    path, options = write("site,when,point,reading", *long), {"site": "site", "pivot": ["point", "reading"]}
    logs = read(path, **options)
    expected = read(write("site,when,tank,pump", *(",".join(map(str, r)) for r in wide), name="wide.csv"), site="site")
    assert [steps(logs, site) for site in "AB"] == [steps(expected, site) for site in "AB"]
    assert len(dropped(logs, "A")["of other variables"]) == 6 and "from 18 logged rows" in str(logs)
    with pytest.raises(InputError, match="no value of 'tanks' for the site 'A'"):
        read(path, state="tanks", **options)
    with pytest.raises(InputError, match="same time but differ in 'tank'"):
        read(write("site,when,point,reading", *long, "A,2,tank,95"), **options)


def test_files_of_points_are_joined_on_time(write, tmp_path):
    write("when,Value (m)", "1,31", "2,32", "3,33", "4,34", "5,35", name="tank.csv")
    write("when;Value (%)", "4;7", "2;5,5", "1;4", name="pump.csv")
    for names in ({}, {"state": "Value (m)", "action": "Value (%)"}):
        logs = read(tmp_path / "*.csv", join=True, **names)
        assert steps(logs) == [[31, 4, 32], [32, 5.5, 33], [34, 7, 35]]
        assert list(dropped(logs)) == ["with a missing value"]
    with pytest.raises(InputError, match=r"pump\.csv has no column 'tank'"):
        read(tmp_path / "*.csv")


def test_local_times_are_not_joined_to_utc_without_a_zone(write):
    files = [
        write("when,tank", "2019-05-14T07:00Z,31", "2019-05-14T08:00Z,32", name="a.csv"),
        write("when,pump", "2019-05-14 07:00,2", "2019-05-14 09:00,4", name="b.csv"),
    ]
    with pytest.raises(InputError, match="time_zone"):
        read(files, join=True)
    assert steps(read(files, join=True, time_zone=BERLIN)) == [[31, 4, 32]]


def test_a_carried_value_holds_until_the_next_but_not_over_a_marker(write):
    pumps = ["", "On", "", "n/a", "", "Off", "", ""]
    path = write("when,tank,pump", *(f"{row},{row},{pump}" for row, pump in enumerate(pumps)))
    assert steps(read(path, carry="pump", missing="n/a")) == [[1, 1, 2], [2, 1, 3], [5, 0, 6], [6, 0, 7]]
    with pytest.raises(InputError, match=r"row 2, column 'pump' is empty.*carry"):
        read(path, missing="n/a")


def test_changes_between_the_samples_are_carried_to_them(write):
    tank = write("when,tank", "10,1", "20,2", "30,3", "40,4", name="a.csv")
    pump = write("when,pump", "3,5", "24,6", "30,7", name="b.csv")
    assert steps(read([tank, pump], join=True, carry="pump")) == [[1, 5, 2], [2, 5, 3], [3, 7, 4]]
    grid = read([tank, pump], join=True, carry=["tank", "pump"], step=8)
    assert steps(grid) == [[1, 5, 2], [2, 6, 3], [3, 7, 4]] and grid.times["log"][:, 0].tolist() == [16, 24, 32]

import gzip
import json
import random
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import mftorch
from mftorch import InputError, read_transitions
from mftorch.data.table_file import TableFile

CLEAN = """episode,step,x,action,reward,next_x,terminated
0,0,0.5,1,-1.25,1200.5,0
0,1,1200.5,0,2,3,1
1,0,-4,2,0.1,7,0
"""
LINES = CLEAN.splitlines()
ARRAYS = {
    "observations": [[0.5], [1200.5], [-4]],
    "actions": [1, 0, 2],
    "rewards": [-1.25, 2, 0.1],
    "next_observations": [[1200.5], [3], [7]],
    "terminated": [False, True, False],
}


def assert_clean(found):
    assert {name: getattr(found, name).tolist() for name in ARRAYS} == ARRAYS


def written(folder, text, name="steps.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case": "\n".join([LINES[0].title().replace("_", " "), *LINES[1:]]),
    "title": 'Trial "B", spring\nexported today\n\n' + CLEAN,
    "empty rows": "\n".join([*LINES[:2], "", ",,,,,,", "  ", *LINES[2:], "", ""]),
    "unsorted": "\n".join(LINES[row] for row in (0, 3, 2, 1)),
    "closing separators": "\n".join([LINES[0], *(line + "," for line in LINES[1:])]),
    "index column": "\n".join(f"{row or ''},{line}" for row, line in enumerate(LINES)),
    "words for flags": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "minus sign": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_as_people_save_it_gives_the_same_steps(tmp_path, text):
    found = read_transitions(written(tmp_path, text))
    assert_clean(found)
    assert (found.episode.tolist(), found.columns, found.name) == ([0, 0, 1], ("x",), "steps")


@pytest.mark.parametrize("cell", ["", "inf", "1e30", "NaN", "n/a", "1.2.3"])
def test_an_unusable_cell_is_named_by_file_row_and_column(tmp_path, cell):
    path = written(tmp_path, "A title\n" + CLEAN.replace("\n1,0,", "\n\n1,0,").replace("0.1", cell))
    with pytest.raises(InputError, match=r"steps\.csv, row 6, column 'reward'"):
        read_transitions(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.1", "0,1"), "row 4, has 8 cells; the table has 7"),
        (CLEAN.replace("-1.25", "-1,25"), "cells"),
        (CLEAN.replace("\n", ",note\n").replace("1,note", '1,"note'), "row 3, opens a quote"),
        (CLEAN[:-5], "row 4, has 5 cells"),
        (CLEAN.replace("reward", "rewrd"), "no column 'reward'. Did you mean 'rewrd'"),
        (CLEAN.replace("step", "X"), r"more than one column named \['x'\]"),
        (CLEAN.replace("terminated", "done"), "no column 'terminated'"),
        (CLEAN.replace(",3,1", ",3,2"), "row 3, column 'terminated' holds '2'"),
        (LINES[0] + "\n", "no rows"),
        ("", "no header row"),
    ],
)
def test_a_broken_table_names_its_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_transitions(written(tmp_path, text))


@pytest.mark.parametrize(
    ("rows", "decimal", "expected"),
    [
        ("a;b\n1.234;5\n900;6", None, None),
        ("a;b\n1,234;5\n900;6", None, None),
        ('a,b\n"1,234",5\n900,6', None, None),
        ("a;b\n1.234;5,5\n0,5;6", None, None),
        ("a;b\n1.234;5\n900;6", ",", [1234, 900]),
        ("a;b\n1.234;5\n900;6", ".", [1.234, 900]),
        ("a;b\n1.234;5,5\n900;6", None, [1234, 900]),
        ("a;b\n1,234;5,5\n900;6", None, [1.234, 900]),
        ('a,b\n"1,234",5.5\n900,6', None, [1234, 900]),
        ("a,b\n1.234,5\n900,6", None, [1.234, 900]),
    ],
)
def test_a_number_with_two_readings_needs_evidence_or_an_option(tmp_path, rows, decimal, expected):
    table = TableFile(written(tmp_path, rows), ["a"], decimal=decimal)
    if expected is None:
        with pytest.raises(InputError, match=r"row 2, column 'a' holds '1.234'.*decimal="):
            table.numbers(["a"])
    else:
        assert table.numbers(["a"])[:, 0].tolist() == expected


def every_format(folder):
    pd.read_csv(written(folder, CLEAN)).to_parquet(folder / "steps.parquet")
    (folder / "steps.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    np.savez_compressed(folder / "steps.npz", **ARRAYS)
    return sorted(folder.iterdir())


def test_every_format_gives_the_same_steps_and_a_folder_stands_for_them_all(tmp_path):
    for path in every_format(tmp_path):
        assert_clean(read_transitions(path))
    assert [len(source) for source in mftorch.Task(sources=tmp_path).sources.values()] == [3] * 4


def test_an_archive_never_unpickles_and_does_not_take_dones_for_endings(tmp_path):
    np.savez(tmp_path / "objects.npz", **ARRAYS | {"rewards": np.array([{}, 1, 2], object)})
    with pytest.raises(InputError, match="plain arrays"):
        read_transitions(tmp_path / "objects.npz")
    np.savez(tmp_path / "dones.npz", **{name.replace("terminated", "dones"): x for name, x in ARRAYS.items()})
    with pytest.raises(InputError, match=r"lacks the arrays \['terminated'\]"):
        read_transitions(tmp_path / "dones.npz")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        ([[0.5], [1200.5], [3]], [1, 0], [-1.25, 2], [False, True], [False, False]),
        ([[-4.0], [7]], [2], [0.1], [False], [True]),
    ]
    fields = ("observations", "actions", "rewards", "terminations", "truncations")
    minari.create_dataset_from_buffers(
        "trial-v0",
        [EpisodeBuffer(**dict(zip(fields, map(np.array, episode), strict=True))) for episode in episodes],
        observation_space=gym.spaces.Box(-1e4, 1e4, (1,), np.float64),
        action_space=gym.spaces.Discrete(3),
    )
    found = read_transitions(tmp_path / "trial-v0")
    assert_clean(found)
    assert (found.truncated.tolist(), found.episode.tolist()) == ([False, False, True], [0, 0, 1])
    assert list(mftorch.Task(sources=str(tmp_path / "trial-v0")).sources) == ["trial-v0"]


@pytest.mark.filterwarnings("ignore::mftorch.MftorchWarning")
def test_damaged_files_give_only_clear_errors(tmp_path):
    rng, refused = random.Random(0), 0
    for path in every_format(tmp_path):
        whole = path.read_bytes()
        for _ in range(50):
            at = rng.randrange(len(whole))
            patch = rng.choice([b"", b'"', b",", b";", b"\n", b"\0", b"\xff", b"e9", rng.randbytes(3)])
            path.write_bytes(whole[:at] + patch + whole[at + rng.choice([0, 1, 3, len(whole)]) :])
            try:
                assert np.isfinite(read_transitions(path).rewards).all()
            except InputError as error:
                assert path.name in str(error)
                refused += 1
    assert refused > 100


def test_the_published_source_samples_need_no_options(public_data):
    path = public_data / "iwfqi-sources" / "dam_1.csv"
    found, frame = read_transitions(path), pd.read_csv(path)
    assert np.allclose(found.next_observations, frame[["next_storage", "next_day"]])
    assert np.allclose(found.rewards, frame["reward"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_keeps_its_spaces_and_imports_nothing(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = {"actions": [1, 2], "rewards": [0, 1], "terminations": [False, True], "truncations": [False] * 2}
    buffer = EpisodeBuffer(observations=[0, 4, 5], **episode)
    minari.create_dataset_from_buffers("lake-v0", [buffer], env=gym.make("FrozenLake-v1"))
    task = mftorch.Task(target=tmp_path / "lake-v0")
    assert (task.observations.space, len(task.actions)) == (gym.spaces.Discrete(16), 4)

    (tmp_path / "named_lake.py").write_text("from gymnasium.envs.toy_text import FrozenLakeEnv\n")
    monkeypatch.syspath_prepend(tmp_path)
    facts = json.loads((path := tmp_path / "lake-v0" / "data" / "metadata.json").read_text())
    del facts["observation_space"]
    facts["env_spec"] = json.dumps(json.loads(facts["env_spec"]) | {"entry_point": "named_lake:FrozenLakeEnv"})
    path.write_text(json.dumps(facts))
    assert read_transitions(tmp_path / "lake-v0").rewards.tolist() == [0, 1]
    assert "named_lake" not in sys.modules

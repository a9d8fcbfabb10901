import itertools

import numpy as np
import pandas as pd
import pytest

import mftorch
from mftorch import InputError, MftorchWarning
from mftorch.cli import nas_table
from mftorch.data.nas_table import read_accuracies
from mftorch.envs.nas import nas_task

NAMES = ["skip_connect", "none", "nor_conv_3x3", "nor_conv_1x1", "avg_pool_3x3"]


@pytest.fixture(scope="module")
def made_up():
    """Not NAS-Bench-201: the 'accuracy' spells out the operations as they are written, one digit each."""
    rows = [
        (f"|{a}~0|+|{b}~0|{c}~1|+|{d}~0|{e}~1|{f}~2|", int("".join(str(NAMES.index(n)) for n in (a, b, c, d, e, f))))
        for a, b, c, d, e, f in itertools.product(NAMES, repeat=6)
    ]
    table = pd.DataFrame(rows, columns=["arch", "digits"]).sample(frac=1, random_state=0)
    return table.assign(val_acc_10=table.digits / 1e5, val_acc_200=table.digits / 1e4).drop(columns="digits")


def test_the_search_edits_the_edge_pointed_at(made_up, tmp_path):
    made_up.to_csv(tmp_path / "table.csv", index=False)
    task, rng = nas_task(tmp_path / "table.csv", case="ii"), np.random.default_rng(0)
    high, low = task.high.env, task.simulators[0].env
    starts = np.unique(high.starts(300, rng), axis=0)
    assert starts.tolist() == [[2, 4, 2, 4, 2, 4, pointer] for pointer in range(6)]

    after, rewards, ended = high.transition(starts[[2] * 300], np.full(300, 3), rng)
    assert np.unique(after, axis=0).tolist() == [[2, 4, 3, 4, 2, 4, pointer] for pointer in range(7)]
    assert rewards == pytest.approx(24.4324)  # edges 2 and 3 are written the other way round
    assert np.array_equal(ended, after[:, -1] == 6)

    assert task.state_map(starts[0]).tolist() == [4, 2, 4, 2, 4, 0]
    after, rewards, _ = low.transition(task.low_states(starts[[0] * 300]), np.full(300, 3), rng)
    assert np.unique(after, axis=0).tolist() == [[4, 2, 4, 2, 4, pointer] for pointer in range(1, 7)]
    assert rewards == pytest.approx(1.44224)  # edge 0 is `none`, whatever the action
    assert low.transition(task.low_states(starts[[5]]), np.array([0]), rng)[1] == pytest.approx(1.44220)

    learner = mftorch.MFMCRL(task, low_returns=2).learn(3000)
    assert learner.evaluate(2000).mean() > mftorch.MFMCRL(task).learn(1).evaluate(2000).mean() + 2
    assert mftorch.MC(task, q=mftorch.Table()).learn(5).q_values(starts).shape == (6, 5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table: table[1:], "lacks 1 of the 15,625"),
        (lambda table: table.iloc[[0, 1, 0]], "row 4.*each architecture once"),
        (lambda table: table[:3].assign(arch="|conv~0|"), "row 2.*an architecture such as"),
        (lambda table: table[:3].assign(val_acc_200=101), "from 0 to 100"),
        (lambda table: table[:3].drop(columns="val_acc_10"), "no column 'val_acc_10'"),
    ],
)
def test_a_faulty_table_is_refused(made_up, damage, message, tmp_path):
    damage(made_up).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match=message):
        read_accuracies(tmp_path / "table.csv", (10, 200))


def test_without_data_it_says_how_to_get_them(tmp_path):
    for data in (None, tmp_path):
        with pytest.raises(InputError, match="mftorch nas-table"):
            nas_task(data)


def test_the_optimum_on_the_real_table(public_data):
    assert mftorch.optimum(nas_task(public_data / "nasbench201")).score == pytest.approx(42.14, abs=0.01)


def test_the_table_built_from_the_download_agrees_with_the_public_one(public_data, tmp_path):
    pytest.importorskip("nats_bench")
    with pytest.warns(MftorchWarning, match="holds 3 of the 15,625"):
        nas_table.main([str(public_data / "nasbench201" / "NATS-tss-v1_0-3ffb9-simple"), str(tmp_path)])
    for name in ("nb201_cifar10.csv.gz", "nb201_cifar100.csv.gz", "nb201_ImageNet16-120.csv.gz"):
        built, public = (pd.read_csv(folder / name, index_col=0) for folder in (tmp_path, public_data / "nasbench201"))
        pd.testing.assert_frame_equal(built, public.loc[built.index], atol=0.01)
    with pytest.raises(InputError, match="not the unpacked folder"):
        nas_table.main([str(tmp_path), str(tmp_path)])

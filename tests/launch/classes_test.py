"""The commands on a target of classes, and their explanations."""

import io

import numpy as np
import pandas as pd
import pytest

import ppd_icl
from ppd_icl.plots import predictions

ASKED = "predict --data=pets.csv --queries=pets.csv"


@pytest.fixture(autouse=True)
def pets(command):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.uniform(0, 3, 90), "idle": rng.normal(size=90)})
    table["pet"] = np.array(["=cat", "dog", "eel"])[table["size"].astype(int)]
    table["code"], table["big"] = table["size"].astype(int), 1 * (table["size"] > 1.5)
    table.loc[0, "idle"] = table.loc[1, "pet"] = None
    table.to_csv("pets.csv", index=False)
    return table


@pytest.mark.slow
def test_text_gets_each_class_probability(command, pets):
    given = (
        "--target=pet --features=size,idle --save=m.json --plot=p.png --explain=e.csv"
    )
    status, out, err = command(f"{ASKED} {given}")
    found, why = pd.read_csv(io.StringIO(out)), pd.read_csv("e.csv")
    assert status == 0 and "running the adaptive classifier" in err
    assert list(found)[-4:] == ["predicted", "p_=cat", "p_dog", "p_eel"]
    assert set(found.predicted) == {"'=cat", "dog", "eel"}
    assert np.mean(found.predicted.str.lstrip("'") == pets.pet) > 0.93
    total = why.baseline + why.share_size + why.share_idle
    np.testing.assert_allclose(total, found.filter(like="p_").max(axis=1))
    # The first line of the file is its header.
    assert np.median(abs(pets["size"].to_numpy()[why.row_1 - 2] - pets["size"])) < 0.3
    assert command("predict --queries=pets.csv --model=m.json")[1] == out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "columns"),
    [
        ("--target=big", ["predicted", "p_0", "p_1"]),
        ("--target=code --categorical=code", ["p_0", "p_1", "p_2"]),
        ("--target=big --quantiles=0.5", ["mean", "sd", "q0.5"]),
    ],
)
def test_numbers_are_classes_if_they_are_0_and_1_or_are_named(command, given, columns):
    status, out, _ = command(f"{ASKED} --features=size {given} --plot=p.png")
    assert status == 0 and out.splitlines()[0].split(",")[-3:] == columns


@pytest.mark.slow
def test_validate_scores_classes(command):
    status, out, _ = command(
        "validate --data=pets.csv --target=pet --features=size --folds=2 --plot=c.png"
    )
    scores = pd.read_csv(io.StringIO(out), index_col="model")
    assert (
        status == 0
        and scores.error_rate.adaptive < 0.15
        and scores.log_score.constant > 1
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--target=pet --exceeds=1", "classes, which take no --exceeds"),
        ("--target=pet --noadaptive", "'pet' holds classes; use the adaptive"),
        ("--target=pet --bins=4", "classes, which take no --bins"),
        (
            "--target=size --noadaptive --explain=e.csv",
            "only the adaptive model explains",
        ),
        ("--target=pet --explain=pets.csv", "pets.csv"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(command, given, message):
    status, out, err = command(f"{ASKED} --features=idle {given}")
    assert status == 2 and not out and message in err.splitlines()[-1]


def test_text_that_repeats_is_a_feature_however_many_levels_it_has():
    shops = [f"shop {i % 75}" for i in range(300)]
    table = pd.DataFrame({"shop": shops, "name": [f"n{i}" for i in range(300)]})
    table["note"] = table.name[:100]
    table.assign(u=np.sin(range(300)), y=np.cos(range(300))).to_csv(
        "s.csv", index=False
    )
    assert list(ppd_icl.read_observations("s.csv", "y", adaptive=True)[0]) == [
        "shop",
        "u",
    ]


def test_measurements_among_marks_are_no_classes():
    pd.DataFrame(
        {"u": np.sin(range(100)), "y": ["ND"] * 60 + [i / 8 for i in range(40)]}
    ).to_csv("s.csv", index=False)
    with pytest.raises(ppd_icl.InputError, match="'ND' is not a finite number"):
        ppd_icl.read_observations("s.csv", "y", adaptive=True)


def test_a_series_is_drawn_as_a_line_in_time():
    X = pd.DataFrame(
        {"day": pd.to_datetime(["2020-01-03", "2020-01-01", "2020-01-02"])}
    )
    summary = pd.DataFrame(0.0, range(3), ["mean", "low", "high"])
    data = predictions.band(X, pd.Series([3.0, 1, 2]), X, summary).axes[0].lines[-1]
    assert data.get_linestyle() == "-" and list(data.get_ydata()) == [1, 2, 3]

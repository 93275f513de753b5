"""Our values beside the published ones."""

import pandas as pd

from ppd_icl import datasets

KEYS = ["figure", "prior", "d", "eval_inputs", "lengthscale", "noise_sd", "model"]
KEYS += ["n_min", "n_max", "depth", "bins", "n", "metric"]
COLUMNS = [*KEYS, "value", "stderr"]

_COUNTS = ["d", "n_min", "n_max", "depth", "bins", "n"]


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """The published file's columns and `stderr`, in one order and one type each."""
    types = dict.fromkeys(_COUNTS, "Int64") | dict.fromkeys(
        ("lengthscale", "noise_sd", "value", "stderr"), "float64"
    )
    types |= dict.fromkeys(
        ("figure", "prior", "eval_inputs", "model", "metric"), "object"
    )
    return table.reindex(columns=COLUMNS).astype(types).reset_index(drop=True)


def beside_published(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a `published` column, empty where the paper has no value."""
    theirs = (
        tidy(datasets.published())
        .drop(columns="stderr")
        .rename(columns={"value": "published"})
    )
    # The paper's tables have the coverage of three of Figure 5's models.
    again = theirs[theirs.figure == "table"].assign(figure="5")
    return tidy(table).merge(pd.concat([theirs, again]), "left", KEYS)


def scoreboard(table: pd.DataFrame) -> pd.DataFrame:
    """Log TV, ours minus theirs, over the points that both have; below 0 we lead."""
    both = beside_published(table).dropna(subset="published")
    both = both[both.metric.str.endswith("_tv")]
    gap = both.value - both.published
    groups = {str(k): v for k, v in sorted(gap.groupby(both.figure.astype(int)))} | {
        "all": gap
    }
    return pd.DataFrame(
        {
            "figure": name,
            "points": len(gaps),
            "median": gaps.median(),
            "share_at_or_below": (gaps <= 0).mean(),
            "share_within_0.1": (gaps <= 0.1).mean(),
            "worst": gaps.max(),
        }
        for name, gaps in groups.items()
    )


def best_published() -> pd.DataFrame:
    """For each d, depth and n, the lowest log TV among the paper's three models."""
    theirs = datasets.published().query("figure in ('7', '9', '10')")
    return theirs.groupby(["d", "depth", "n"], as_index=False).agg(
        published=("value", "min")
    )

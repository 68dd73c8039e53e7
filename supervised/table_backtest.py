"""`omegabuffer weigh --backtest`: `backtest` on a table, with a linear model and with boosting."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from omegabuffer.runs.statistics import format_markdown_table
from omegabuffer.supervised.backtesting import backtest
from omegabuffer.supervised.columns import format_cell, format_number, is_label, to_float_array
from omegabuffer.supervised.columns.frames import ParsedTimes
from omegabuffer.supervised.tables.examples import TableExamples

_MAX_ROWS = 50_000


def build_reference_models(*, is_classification: bool) -> dict[str, Any]:
    """Returns fast substitutes for the user's model, by name."""
    boosting = (HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor)(
        max_iter=40,
        learning_rate=0.25,
        max_leaf_nodes=15,
        l2_regularization=1.0,
        early_stopping=False,
        random_state=0,
    )
    return {
        "linear": make_pipeline(StandardScaler(), LogisticRegression() if is_classification else Ridge()),
        "boosting": boosting,
    }


def backtest_table(examples: TableExamples, horizon: float) -> Iterator[str]:
    """Yields a Markdown table of errors for each reference model."""
    _, inputs, timestamps, target = examples
    if target is None or not inputs.names:
        raise ValueError("--backtest needs a --target, and another column to predict it from")
    if target.dtype.is_nested():
        raise ValueError(f"--backtest needs one element of the array {target.name!r} as --target")
    rows = np.sort(np.random.default_rng(0).permutation(len(timestamps))[:_MAX_ROWS])
    is_classification = is_label(target)
    y = (
        target[rows].cast(pl.String).cast(pl.Categorical)
        if is_classification
        else to_float_array(target)[rows]
    )
    metric = "error rate" if is_classification else "root mean squared error"
    sampled = f", on {len(rows):,} of the rows" * (len(rows) < len(timestamps))
    for name, model in build_reference_models(is_classification=is_classification).items():
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            results = backtest(model, inputs[rows], ParsedTimes(timestamps[rows]), y, horizon=horizon)
        errors = results.drop("origin")
        lines = [results.columns]
        lines += [
            [format_cell(origin), *map(format_number, row_errors)] for origin, *row_errors in results.rows()
        ]
        lines.append(["mean", *map(format_number, errors.mean().row(0))])
        yield f"Backtest of {name}: the {metric} after each origin{sampled}.\n{format_markdown_table(lines)}"

"""The pictures of the diagnostics report."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probgraph.plots.canvas import literal

_MODEL, _DATA, _PROBLEM = "#7fb0dc", "#1c2430", "#c2330e"


def _panels(count: int, height: float = 2.2) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 else 3)
    rows = ceil(count / columns)
    figure = Figure(figsize=(9.5, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, position + 1) for position in range(count)]
    for ax in panels:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, panels


def plot_history(history: np.ndarray) -> Figure:
    figure, (ax,) = _panels(1, 2.6)
    ax.plot(np.arange(1, len(history) + 1), history, color=_DATA, marker="." if len(history) < 60 else "")
    ax.set(xlabel="iteration", ylabel="ELBO")
    ax.locator_params("x", integer=True)
    ax.ticklabel_format(axis="y", useOffset=False)
    return figure


def plot_intervals(table: pd.DataFrame) -> Figure:
    figure, (ax,) = _panels(1, 0.9 + 0.2 * len(table))
    places = np.arange(len(table))
    ax.axvline(0, color="0.8", linewidth=1)
    ax.hlines(places, table["5%"], table["95%"], color=_MODEL, linewidth=4)
    ax.plot(table["mean"], places, ".", color=_DATA)
    ax.set_yticks(places, [literal(name) for name in table.index], fontsize=8)
    ax.set(xlabel="mean and 90% interval", ylim=(len(table) - 0.5, -0.5))
    return figure


def plot_checks(checks: Sequence[Any]) -> Figure:
    figure, panels = _panels(len(checks))
    for ax, check in zip(panels, checks, strict=True):
        color = _PROBLEM if check.failed else _DATA
        ax.hist(check.replicated, bins=20, color=_MODEL)
        ax.axvline(check.observed.mean(), color=color, linewidth=2)
        ax.set_title(check.name, color=color, fontsize=10)
        ax.set_yticks([])
        ax.locator_params("x", nbins=4)
        ax.spines["left"].set_visible(False)
    return figure


def plot_histograms(histograms: Sequence[Any]) -> Figure:
    figure, panels = _panels(len(histograms))
    for ax, histogram in zip(panels, histograms, strict=True):
        low, high = np.quantile(histogram.replicated, [0.05, 0.95], axis=0)
        ax.stairs(high, histogram.edges, baseline=low, fill=True, color=_MODEL)
        ax.stairs(histogram.observed, histogram.edges, color=_DATA, linewidth=1.5)
        ax.set(xlabel=literal(histogram.name), ylabel="count")
    return figure

"""Pictures of a fitted GTM. Each function draws on ``ax``, or on a new figure, and returns its axes.

On a two-dimensional lattice a value for each node is drawn as an image; on a line, as a curve.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.spatial import KDTree

from probgraph.errors import InputError
from probgraph.plots.canvas import axes_or_new, literal

__all__ = [
    "plot_density",
    "plot_features",
    "plot_landscape",
    "plot_magnification",
    "plot_means",
    "plot_modes",
    "plot_posterior",
]

MAX_PLANES = 64
_MAX_CLASSES = 20
_MAX_LINKS = 5_000
_OTHER = (0.75, 0.75, 0.75)


def plot_means(gtm: Any, X: Any, labels: Any = None, *, spread: bool = True, ax: Axes | None = None) -> Axes:
    """Each row at its posterior mean, coloured by a class or a number.

    In many dimensions a posterior sits on one node. Where such rows would hide a quarter of all, ``spread``
    draws them in a disc around their node, and the title says so.
    """
    means = np.asarray(gtm.transform(X))
    places = _spread_piles(gtm, means) if spread and means.shape[1] == 2 else None
    if places is None:
        return _scatter(_map_axes(gtm, ax, "Posterior means"), means, labels)
    return _scatter(_map_axes(gtm, ax, "Posterior means (rows on one node spread out)"), places, labels)


def _spread_piles(gtm: Any, means: np.ndarray) -> np.ndarray | None:
    spacing = min(2 / (max(gtm.model_.grid) - 1), 0.11)  # wider discs would cross the frame
    distances, nodes = KDTree(gtm.lattice_).query(means)
    rows = np.flatnonzero(distances < 0.15 * spacing)
    piles = pd.Series(rows).groupby(nodes[rows])
    rank, size = piles.cumcount().to_numpy(), piles.transform("size").to_numpy()
    if np.count_nonzero(rank) <= len(means) / 4:
        return None
    # A sunflower's pattern, which packs evenly. All but the largest piles share one density.
    radius = 0.5 * spacing * np.sqrt((rank + 0.5) / np.maximum(size, np.quantile(size, 0.75)))
    offsets = radius * np.exp(1j * np.pi * (3 - 5**0.5) * rank)
    spread = means.copy()
    spread[rows] = gtm.lattice_[nodes[rows]] + np.column_stack([offsets.real, offsets.imag])
    return spread


def plot_modes(gtm: Any, X: Any, labels: Any = None, *, ax: Axes | None = None) -> Axes:
    """Each row at its most probable node, with a line to its mean. A long line marks a row with two homes."""
    modes, means = gtm.lattice_[gtm.predict(X)], np.asarray(gtm.transform(X))
    ax = _scatter(_map_axes(gtm, ax, "Posterior modes, with lines to the means"), modes, labels)
    heights = np.asarray(ax.collections[0].get_offsets())[:, 1]
    longest = np.argsort(-np.linalg.norm(modes - means, axis=1))[:_MAX_LINKS]
    ends = means[:, 1] if means.shape[1] == 2 else heights
    gaps = np.full(len(modes), np.nan)
    x, y = (
        np.column_stack([*pair, gaps])[longest].ravel()
        for pair in ((modes[:, 0], means[:, 0]), (heights, ends))
    )
    ax.plot(x, y, color="0.4", linewidth=0.5, zorder=0)
    return ax


def plot_magnification(gtm: Any, *, ax: Axes | None = None) -> Axes:
    """How far the map is stretched. Ridges separate clusters that lie close on the map."""
    ax = _map_axes(gtm, ax, "Magnification")
    return _field(ax, gtm, gtm.magnification(), "data space per unit of map", cmap="cividis")


def plot_density(gtm: Any, X: Any, sample_weight: Any = None, *, ax: Axes | None = None) -> Axes:
    """How many rows of ``X`` each node explains."""
    ax = _map_axes(gtm, ax, "Density")
    return _field(ax, gtm, gtm.occupancy(X, sample_weight), "rows per node", cmap="Blues", vmin=0)


def plot_posterior(gtm: Any, row: Any, *, ax: Axes | None = None) -> Axes:
    """One row's posterior over the nodes, with a cross at its mean."""
    if isinstance(row, pd.Series):
        row = row.to_frame().T
    elif np.ndim(row) == 1:
        row = np.asarray(row)[None]
    if len(row) != 1:
        raise InputError(f"plot_posterior draws one row; got {len(row)}. plot_density draws many.")
    shares = gtm.predict_proba(row)[0]
    ax = _field(_map_axes(gtm, ax, "Posterior of one row"), gtm, shares, "probability", cmap="Blues", vmin=0)
    mean = [*(shares @ gtm.lattice_), 0]
    ax.plot(mean[0], mean[1], "+", color="crimson", markersize=12)
    return ax


def plot_landscape(estimator: Any, target: int = 0, *, ax: Axes | None = None) -> Axes:
    """A `GTMClassifier`'s classes, or a `GTMRegressor`'s property number ``target``. Empty nodes fade out."""
    gtm, occupancy = estimator.map_, estimator.occupancy_
    opacity = np.minimum(occupancy / np.median(occupancy[occupancy > occupancy.mean() / 100]), 1)
    if not hasattr(estimator, "classes_"):
        values = estimator.landscape_.reshape(len(occupancy), -1)
        if not 0 <= target < values.shape[1]:
            raise InputError(f"target must be from 0 to {values.shape[1] - 1}; got {target}.")
        ax = _map_axes(gtm, ax, "Property landscape")
        return _field(ax, gtm, values[:, target], "mean of the property", opacity=opacity)

    ax = _map_axes(gtm, ax, "Class landscape")
    colors = _class_colors(ax, estimator.classes_, occupancy @ estimator.landscape_)
    if gtm.lattice_.shape[1] == 1:
        ax.stackplot(gtm.lattice_[:, 0], (occupancy[:, None] * estimator.landscape_).T, colors=colors)
        ax.set_ylabel("rows per node")
    else:
        _image(ax, gtm, np.column_stack([estimator.landscape_ @ colors, opacity]).clip(0, 1))
    return ax


def plot_features(gtm: Any, features: Sequence[int | str] | None = None, *, axes: Any = None) -> np.ndarray:
    """One plane for each feature, by name or position: its value across the map. Returns an array of axes."""
    centers = gtm.centers_
    names = list(getattr(gtm, "feature_names_in_", [f"feature {d}" for d in range(centers.shape[1])]))
    chosen = range(len(names)) if features is None else [_position(feature, names) for feature in features]
    if not 1 <= len(chosen) <= MAX_PLANES:
        raise InputError(f"Name 1 to {MAX_PLANES} features to draw, with features=; got {len(chosen)}.")
    axes = _grid_of_axes(len(chosen)) if axes is None else np.ravel(axes)
    if len(axes) < len(chosen):
        raise InputError(f"{len(chosen)} features need as many axes; got {len(axes)}.")
    for ax, column in zip(axes, chosen, strict=False):
        _field(_map_axes(gtm, ax, _short(names[column])), gtm, centers[:, column], "")
        ax.set(xlabel="", ylabel="", xticks=[])
        if gtm.lattice_.shape[1] == 2:
            ax.set_yticks([])
    return axes[: len(chosen)]


def _position(feature: int | str, names: list[str]) -> int:
    if feature in names:
        return names.index(str(feature))
    if isinstance(feature, int | np.integer) and 0 <= feature < len(names):
        return int(feature)
    raise InputError(f"The map has no feature {feature!r}.")


def _grid_of_axes(count: int) -> np.ndarray:
    import matplotlib.pyplot as plt

    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(2.7 * columns, 2.2 * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, place + 1) for place in range(count)])


def _map_axes(gtm: Any, ax: Axes | None, title: str) -> Axes:
    is_plane = gtm.lattice_.shape[1] == 2
    ax = axes_or_new(ax, (7, 5.6) if is_plane else (7, 3.6))
    ax.set(title=title, xlabel="x", xlim=(-1.06, 1.06), xticks=[-1, 0, 1])
    if is_plane:
        ax.set(ylabel="y", ylim=(-1.06, 1.06), yticks=[-1, 0, 1], aspect="equal")
    return ax


def _field(
    ax: Axes, gtm: Any, values: np.ndarray, unit: str, opacity: np.ndarray | None = None, **style: Any
) -> Axes:
    if gtm.lattice_.shape[1] == 1:
        ax.plot(gtm.lattice_[:, 0], values, color="0.6", linewidth=1)
        ax.scatter(gtm.lattice_[:, 0], values, s=14, zorder=2).set(alpha=opacity)
        ax.set_ylabel(unit)
    else:
        alpha = None if opacity is None else _as_image(gtm, opacity)
        ax.figure.colorbar(_image(ax, gtm, values, alpha=alpha, **style), ax=ax, label=unit, shrink=0.85)
    return ax


def _as_image(gtm: Any, values: np.ndarray) -> np.ndarray:
    return values.reshape(*gtm.model_.grid, *values.shape[1:]).swapaxes(0, 1)


def _image(ax: Axes, gtm: Any, values: np.ndarray, **style: Any) -> Any:
    x, y = (1 + 1 / (size - 1) for size in gtm.model_.grid)  # each pixel is centred on its node
    ax.set(xlim=(-x, x), ylim=(-y, y))
    return ax.imshow(
        _as_image(gtm, values), origin="lower", extent=(-x, x, -y, y), interpolation="nearest", **style
    )


def _scatter(ax: Axes, places: np.ndarray, labels: Any) -> Axes:
    if labels is not None and np.shape(labels) != (len(places),):
        raise InputError(f"labels must have one entry for each of the {len(places)} rows.")
    if places.shape[1] == 1:
        places = np.column_stack([places, np.random.default_rng(0).random(len(places))])
        ax.set(yticks=[], ylabel="(spread at random)")
    style: dict[str, Any] = {"s": np.clip(12_000 / len(places), 1, 24), "linewidths": 0, "alpha": 0.85}
    x, y = places.T
    if labels is None:
        ax.scatter(x, y, **style)
    elif (numbers := as_measurements(labels)) is not None:
        colors = colormaps["viridis"].with_extremes(bad=_OTHER)
        points = ax.scatter(x, y, c=numbers, cmap=colors, plotnonfinite=True, **style)
        ax.figure.colorbar(points, ax=ax, shrink=0.85)
    else:
        column = pd.Series(np.asarray(labels, dtype=object))
        codes, classes = pd.factorize(column.fillna(""), sort=True)
        ax.scatter(x, y, c=_class_colors(ax, classes, np.bincount(codes))[codes], **style)
    return ax


def as_measurements(labels: Any) -> np.ndarray | None:
    """The labels as numbers, if they are measurements and not the codes of a few classes."""
    column = pd.Series(np.asarray(labels, dtype=object)).replace("", np.nan)
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if numbers.count() < column.count():
        return None
    return (
        numbers.to_numpy() if numbers.nunique() > _MAX_CLASSES or (numbers.dropna() % 1 != 0).any() else None
    )


def _class_colors(ax: Axes, classes: Any, sizes: np.ndarray) -> np.ndarray:
    """(classes, 3) colours, with their legend. Beyond the palette, the smallest classes share grey."""
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_CLASSES])
    colors = np.tile(_OTHER, (len(classes), 1))
    colors[shown] = colormaps["tab10" if len(shown) <= 10 else "tab20"](np.arange(len(shown)))[:, :3]
    entries = [(_short(classes[code]) or "(none)", colors[code]) for code in shown]
    if len(classes) > len(shown):
        entries.append((f"{len(classes) - len(shown):,} others", _OTHER))
    handles = [Line2D([], [], marker="o", linestyle="", color=color) for _, color in entries]
    legend = ax.legend(handles, ["-"] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(name)  # the legend itself would hide a name that starts with an underscore
    return colors


def _short(name: object) -> str:
    text = str(name)
    return literal(text if len(text) <= 28 else text[:27] + "…")

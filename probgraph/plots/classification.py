"""Pictures of a classification run: learning curves, the confusion matrix, and lattice activity by class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probgraph.plots.canvas import literal, short_label

_MOST_CLASSES = 12
_COLORS = {"training": "tab:blue", "validation": "tab:orange"}


def _figure(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, np.ndarray]:
    import matplotlib.pyplot as plt

    return plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)


def learning_curves(histories: Sequence[list[dict[str, Any]]]) -> Figure:
    """A panel for each phase of the ``history_`` of one or more classifiers. Dots mark the epochs kept."""
    names = [phase["name"] for phase in histories[0]]
    maps = [name for name in names if name.startswith("map")]
    supervised = [name for name in names if name not in maps]
    rows = 3 if maps else 2
    figure, axes = _figure(rows, len(supervised), (max(3.6 * len(supervised) + 1, 7), 2.6 * rows + 0.4))
    alpha = 1 if len(histories) == 1 else 0.55
    for phase in (phase for history in histories for phase in history):
        name, kept = phase["name"], phase.get("snapshots") or [phase["best_epoch"]]
        for curve, values in phase["curves"].items():
            side, _, measure = curve.partition("_")
            row, columns = (2, maps) if name in maps else (int(measure == "accuracy"), supervised)
            ax = axes[row, columns.index(name)]
            color = _COLORS.get(side, _COLORS["training"])
            ax.plot(range(1, len(values) + 1), values, color=color, alpha=alpha, linewidth=0.9, label=side)
            if any(kept) and side != "training":
                ax.plot(
                    kept, np.take(values, np.subtract(kept, 1)), "o", color="black", markersize=3, zorder=3
                )
            label = (
                "loss" if measure == "loss" else curve.replace("_", " ") + " (%)" * (measure == "accuracy")
            )
            ax.set(xlabel="epoch", ylabel=label, title="" if measure == "accuracy" else name)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    lines, labels = axes[0, 0].get_legend_handles_labels()
    axes[0, 0].legend(lines[:2], labels[:2], frameon=False)
    figure.suptitle("Learning curves: a line for each fold, a dot at each epoch kept", fontsize=11)
    return figure


def confusion_matrix(counts: np.ndarray, classes: Sequence[Any]) -> Figure:
    """Rows are true classes. Cells show counts, and are shaded by their share of the row."""
    side = min(3.6 + 0.4 * len(classes), 14)
    figure, ((ax,),) = _figure(1, 1, (side + 1, side))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(
        ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8
    )
    if len(classes) <= 30:
        names = list(map(short_label, classes))
        ax.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 5))
        ax.set_yticks(range(len(names)), names)
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if shares[row, column] > 0.55 else "black"
            ax.text(column, row, str(count), ha="center", va="center", color=color, fontsize=9)
    ax.set(
        xlabel="predicted", ylabel="true", title=f"Test graphs: {np.trace(counts) / counts.sum():.1%} right"
    )
    return figure


def class_heatmaps(activity: Sequence[Any], classes: Sequence[Any], title: str = "") -> Figure:
    """Mean lattice activity, a column a class and a row a layer, as in the paper's Figure 2.

    ``activity`` has a (layers, *grid) array for each class, or None to leave it out. A row shares one scale.
    """
    from matplotlib.colors import PowerNorm

    present = [
        (label, np.asarray(own)) for label, own in zip(classes, activity, strict=True) if own is not None
    ]
    shown = present[:_MOST_CLASSES]
    maps = np.stack([np.atleast_3d(own) for _, own in shown], axis=1)
    figure, axes = _figure(len(maps), len(shown), (max(1.6 * len(shown) + 1.6, 6.4), 2.1 * len(maps) + 0.7))
    for layer, (row, layer_maps) in enumerate(zip(axes, maps, strict=True), 1):
        # A few cells hold most nodes; the square root keeps the rest visible.
        norm = PowerNorm(0.5, vmin=0, vmax=layer_maps.max() or 1)
        for ax, (label, _), values in zip(row, shown, layer_maps, strict=True):
            image = ax.imshow(values.T, origin="lower", norm=norm, cmap="magma", aspect="auto")
            ax.set(xticks=[], yticks=[], title=f"class {short_label(label)}" if layer == 1 else "")
        row[0].set_ylabel(f"layer {layer}")
        figure.colorbar(image, ax=row, ticks=MaxNLocator(4))
    cut = f" (the first {len(shown)} of {len(present)} classes)" if len(shown) < len(present) else ""
    figure.suptitle(f"{literal(title) or 'Mean lattice activity'}{cut}", fontsize=11)
    return figure

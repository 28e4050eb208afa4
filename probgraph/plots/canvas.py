"""Figures that need no screen, and text that matplotlib shows as it is."""

import os

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probgraph.files.writing import atomic_path


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's label as mathematics."""
    return str(text).replace("$", r"\$")


def short_label(label: object, most: int = 20) -> str:
    text = str(label)
    return literal(text if len(text) <= most else f"{text[: most - 1]}…")


def axes_or_new(ax: Axes | None, figsize: tuple[float, float] = (6.4, 5.6)) -> Axes:
    """The given axes, or those of a new pyplot figure, which a notebook or ``plt.show()`` displays."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=figsize, layout="constrained")[1]


def save_figure(path: str | os.PathLike[str], drawn: Axes | Figure) -> None:
    """Write the figure atomically, and close it."""
    import matplotlib.pyplot as plt

    figure = drawn.get_figure(root=True)
    assert figure is not None
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=130)
    plt.close(figure)

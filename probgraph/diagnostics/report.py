"""A diagnosis as one self-contained page."""

import base64
import io
import os
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from probgraph.diagnostics.verdict import plain_number
from probgraph.files.writing import write_text
from probgraph.plots import diagnostics as plots

if TYPE_CHECKING:
    from probgraph.diagnostics.verdict import Diagnosis

_SHOWN = 40


def write_report(diagnosis: "Diagnosis", path: str | os.PathLike[str], title: str) -> None:
    table = diagnosis.intervals
    is_weight = table.index.str.startswith("weights[")
    interest = table["r_hat"] if diagnosis.facts["method"] == "mcmc" else table["mean"].abs() / table["sd"]
    # Some of each kind: the weights would otherwise crowd out the precision or an added site.
    rank = interest.groupby(table.index.str.split("[").str[0]).rank(method="first", ascending=False)
    shown = np.sort(np.argsort(rank.to_numpy(), kind="stable")[:_SHOWN])
    environment = Environment(
        loader=PackageLoader("probgraph.diagnostics", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"number": plain_number, "embedded": _embedded}
    page = environment.get_template("report.html.jinja").render(
        title=title,
        diagnosis=diagnosis,
        facts=diagnosis.facts,
        intervals=table.iloc[shown],
        history=plots.plot_history(diagnosis.history),
        forest=plots.plot_intervals(table.iloc[shown[is_weight[shown]]]),
        checks=plots.plot_checks(diagnosis.checks),
        histograms=plots.plot_histograms(diagnosis.histograms),
    )
    write_text(path, page)


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

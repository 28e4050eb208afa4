"""``probgraph compare``: classification runs side by side."""

import math
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from probgraph.cli.common import Overwrite, RunFolder, say


def compare(
    runs: Annotated[
        list[Path], typer.Argument(help="Folders written by classify. The first is the baseline.")
    ],
    out: Annotated[Path | None, typer.Option(help="Also write comparison.csv to this folder.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Set classification runs side by side, with paired differences in accuracy."""
    from probgraph.experiments import compare_runs
    from probgraph.files.writing import write_csv

    comparison = compare_runs(runs)
    folder = RunFolder(out, "compare", overwrite) if out else None
    table = Table(box=None, pad_edge=False)
    table.add_column("run", overflow="fold")
    for heading in "model", "folds", "accuracy", "difference", "95% interval", "p":
        table.add_column(heading, justify="right", no_wrap=True)
    remarks = []
    for position, row in enumerate(comparison.itertuples()):
        folds = str(row.folds) if row.folds == row.planned_folds else f"{row.folds} of {row.planned_folds}"
        paired = [] if math.isnan(row.difference) else [f"{row.difference:+.1f}"]
        if not math.isnan(row.p_value):
            paired += [f"{row.difference_low:+.1f} to {row.difference_high:+.1f}", f"{row.p_value:.3f}"]
        table.add_row(row.run, row.model, folds, f"{row.accuracy_mean:.1f} ± {row.accuracy_std:.1f}", *paired)
        if paired:
            remarks.append(f"{row.run} is paired with {row.baseline} on {row.paired_folds:.0f} folds.")
        elif position:
            remarks.append(f"{row.run} is not paired: no run above it has the same data and test folds.")
    say(table)
    for remark in remarks:
        say(remark)
    if comparison["p_value"].notna().any():
        say(
            "Differences are in points. Intervals allow for the folds' shared training graphs (Nadeau and Bengio)."
        )
    if folder:
        write_csv(folder.file("comparison.csv"), comparison)
        folder.finish(
            {"runs": runs},
            {"runs": comparison.astype(object).where(comparison.notna(), None).to_dict("records")},
        )

"""probgraph predict"""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from probgraph.cli.common import MODEL_FILE, Device, Out, Overwrite, RunFolder, say
from probgraph.errors import InputError

_TABLES, _PAIRS, _GRAPHS = "For a map", "For communities", "For a graph classifier"
_MAP = ("map", ("label", "id", "sep", "decimal"))
# Each kind of model: the module that knows its input, and the options that apply.
_PREDICTORS = {
    "GTM": _MAP,
    "GTMClassifier": _MAP,
    "GTMRegressor": _MAP,
    "OSBM": ("communities", ("top",)),
    "GraphClassifier": ("predict_graphs", ("labels", "directed", "explain")),
}


def predict(
    model: Annotated[Path, typer.Argument(help="A saved model, or the folder of a run that holds one.")],
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="INPUT",
            help="New rows, pairs of nodes, or graphs. Without it, communities list the likeliest missing links.",
        ),
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="Column that colours the map.", rich_help_panel=_TABLES)
    ] = None,
    id: Annotated[str | None, typer.Option(help="Column of row names.", rich_help_panel=_TABLES)] = None,
    sep: Annotated[str | None, typer.Option(help="The separator, or 'tab'.", rich_help_panel=_TABLES)] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark.", rich_help_panel=_TABLES)] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, help="Missing links to list.", show_default="100", rich_help_panel=_PAIRS),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="Table of graph files and classes.", rich_help_panel=_GRAPHS)
    ] = None,
    directed: Annotated[
        bool, typer.Option("--directed", help="Edges are arcs.", rich_help_panel=_GRAPHS)
    ] = False,
    explain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GRAPH", help="A graph to explain, by its id. May be repeated.", rich_help_panel=_GRAPHS
        ),
    ] = None,
    out: Out = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Apply a saved model to new rows, pairs of nodes or graphs."""
    from probgraph import load

    if model.is_dir() and not (model / MODEL_FILE).exists():
        raise InputError(f"{model} holds no {MODEL_FILE}. classify saves one only with --refit.")
    estimator = load(model / MODEL_FILE if model.is_dir() else model, device=device)
    kind = type(estimator).__name__
    command, allowed = _PREDICTORS[kind]
    flags = {
        "label": label,
        "id": id,
        "sep": sep,
        "decimal": decimal,
        "top": top,
        "labels": labels,
        "directed": directed,
        "explain": explain,
    }
    options = {name: value for name, value in flags.items() if value}
    if stray := options.keys() - set(allowed):
        raise InputError(f"--{min(stray)} does not apply to a saved {kind}.")
    folder = RunFolder(out, "predict", overwrite)
    say(f"Read a saved {kind} from {model}.")
    figures = import_module(f"probgraph.cli.{command}").predict_with(estimator, source, folder, **options)
    folder.finish({"model": model, "input": source, **options}, figures)

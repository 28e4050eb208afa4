"""``probgraph classify``: cross-validate a graph classifier."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from probgraph.cli.classify_settings import RUN_DEFAULTS, merge_settings
from probgraph.cli.common import MODEL_FILE, Device, Out, Overwrite, RunFolder, say
from probgraph.errors import InputError

if TYPE_CHECKING:
    from probgraph.experiments import Run

_PROTOCOL = "Protocol"
_INPUT = "Input"
_SETTINGS = "Settings (each overrides the preset and --config)"


def _option(text: str, panel: str | None = _SETTINGS, default: str | bool = False) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=default)


def classify(
    dataset: Annotated[
        str,
        typer.Argument(
            help="A TU folder or zip, a TU name to download, or a folder of graph files with labels.csv."
        ),
    ],
    model: Annotated[str | None, _option("gtm, som, pooling, gin or blind.", None, "gtm")] = None,
    preset: Annotated[
        str | None, _option("tuned, paper, or published settings: paper:ENZYMES, ...", None, "tuned")
    ] = None,
    config: Annotated[Path | None, _option("A TOML file of settings, named as these flags.", None)] = None,
    folds: Annotated[int | None, _option("Stratified folds.", _PROTOCOL, "10")] = None,
    repeats: Annotated[int | None, _option("Repeats of the cross-validation.", _PROTOCOL, "1")] = None,
    splits: Annotated[Path | None, _option("A JSON file of folds to use instead.", _PROTOCOL)] = None,
    search: Annotated[
        int | None, _option("Trials of random search inside each fold.", _PROTOCOL, "0")
    ] = None,
    refit: Annotated[bool, _option("Also train on all graphs, and save that model.", _PROTOCOL)] = False,
    jobs: Annotated[int, _option("Processes to run folds in.", _PROTOCOL, True)] = 1,
    scheduler: Annotated[
        str | None, _option("Run folds on the Dask scheduler at this address.", _PROTOCOL)
    ] = None,
    labels: Annotated[Path | None, _option("Table of graph files and classes.", _INPUT, "labels.csv")] = None,
    directed: Annotated[
        bool, typer.Option("--directed", help="Edges are arcs.", rich_help_panel=_INPUT)
    ] = False,
    node_features: Annotated[str | None, _option("Such as label,attributes,degree.", _INPUT, "all")] = None,
    class_weight: Annotated[str | None, _option("'balanced' weighs rare classes up.")] = None,
    training: Annotated[str | None, _option("cycles (end to end), or the paper's phases.")] = None,
    hidden: Annotated[int | None, _option("l: the convolutions' width; in phases, l, 2l and 3l.")] = None,
    mlp_depth: Annotated[int | None, _option("q: layers of the final perceptron.")] = None,
    dropout: Annotated[float | None, _option("Dropout rate.")] = None,
    standardize: Annotated[bool | None, _option("Standardise numeric node features.")] = None,
    grid: Annotated[str | None, _option("The maps' lattice, such as 15x20.")] = None,
    basis: Annotated[str | None, _option("Their basis functions, such as 12x12.")] = None,
    basis_width: Annotated[float | None, _option("σ, in spacings of the basis functions.")] = None,
    regularization: Annotated[str | None, _option("λ: a number, or 1/beta.")] = None,
    map_start: Annotated[str | None, _option("pca or random.")] = None,
    map_rows: Annotated[int | None, _option("The most nodes that a map is fitted to.")] = None,
    map_tol: Annotated[
        float | None, _option("The gain, in nats a node, that counts as EM improving.")
    ] = None,
    epochs: Annotated[int | None, _option("The most epochs of all cycles, or of each phase.")] = None,
    patience: Annotated[int | None, _option("Epochs without improvement that end training.")] = None,
    monitor: Annotated[str | None, _option("Stop and search by validation loss, or accuracy.")] = None,
    batch_size: Annotated[int | None, _option("Graphs in a batch.")] = None,
    pretrain_rate: Annotated[float | None, _option("Phases: learning rate of pre-training.")] = None,
    readout_rate: Annotated[float | None, _option("Phases: learning rate of the readout.")] = None,
    finetune_rate: Annotated[float | None, _option("Phases: learning rate of fine-tuning.")] = None,
    cycles: Annotated[int | None, _option("Cycles: how many, each twice as long as the last.")] = None,
    rate: Annotated[float | None, _option("Cycles: the peak learning rate.")] = None,
    sharpness: Annotated[float | None, _option("Cycles: the maps' β is multiplied by this over l.")] = None,
    smoothing: Annotated[float | None, _option("Cycles: label smoothing.")] = None,
    weight_decay: Annotated[float | None, _option("AdamW's weight decay.")] = None,
    validation_fraction: Annotated[float | None, _option("Share of training graphs held out.")] = None,
    out: Out = None,
    seed: Annotated[int | None, _option("Seed of all random choices.", None, "0")] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Cross-validate a graph classifier. The same command resumes an interrupted run."""
    flags = {name: value for name, value in locals().items() if name not in _NOT_SETTINGS}

    from probgraph.estimators.graph_classifier import GraphClassifier
    from probgraph.experiments import FoldsFailed, cross_validate, read_collection

    given = merge_settings(config, flags)
    protocol = {name: given.pop(name) for name in RUN_DEFAULTS}
    classifier = GraphClassifier(**given, random_state=protocol.pop("seed"), device=device, progress=True)
    classifier._recipe()
    collection = read_collection(dataset, labels, directed or None)
    if collection.labels is None:
        raise InputError(
            f"{dataset} has no labels. A TU collection needs NAME_graph_labels.txt; a folder of graph files needs "
            "labels.csv (or --labels), with the columns file and label."
        )
    for note in collection.notes:
        say(note)
    out = out or Path("probgraph-classify")
    try:
        run = cross_validate(
            classifier,
            collection.graphs,
            collection.labels,
            **protocol,
            ids=collection.ids,
            out=out,
            overwrite=overwrite,
            jobs=jobs,
            scheduler=scheduler,
            report=say,
        )
    except FoldsFailed as failure:
        print(f"probgraph: {failure}\nThe same command runs the failed folds again.", file=sys.stderr)
        raise typer.Exit(
            2 if all(isinstance(e, InputError) for e in failure.errors.values()) else 1
        ) from None

    figures = _summarize(run)
    # Written in place, like the folds: a later call on the same run keeps it.
    if refit and not (out / MODEL_FILE).exists():
        say("Training one model on all the graphs.")
        classifier.fit(collection.graphs, collection.labels).save(out / MODEL_FILE)
    say(f"Kept in {out}: folds.csv, predictions.csv, run.json, folds/" + f", {MODEL_FILE}" * refit)
    folder = RunFolder(out, "classify", overwrite=True)
    _draw(run, folder)
    settings = {name: run.plan[name] for name in ("model", "preset", "node_features", "class_weight", "seed")}
    settings.update(run.plan["settings"], dataset=dataset, directed=directed, device=device, **protocol)
    folder.finish({**settings, "folds": len(run.folds) // run.plan["repeats"]}, figures)


_NOT_SETTINGS = (
    "dataset",
    "config",
    "refit",
    "jobs",
    "scheduler",
    "labels",
    "directed",
    "out",
    "device",
    "overwrite",
)


def _summarize(run: "Run") -> dict[str, Any]:
    table, counts = run.table, run.confusion
    figures = {
        "accuracy_mean": run.accuracy_mean,
        "accuracy_std": run.accuracy_std,
        "balanced_accuracy_mean": table["balanced_accuracy"].mean(),
        "validation_accuracy_mean": table["validation_accuracy"].mean(),
        "majority_accuracy": 100 * counts.sum(1).max() / counts.sum(),
        "cpu_seconds": sum(fold["cpu_seconds"] for fold in run.folds),
        "classes": run.plan["classes"],
        "confusion": counts,
    }
    say(
        f"Test accuracy of {run.plan['model']} over {len(table)} folds: {run.accuracy_mean:.1f}% ± "
        f"{run.accuracy_std:.1f} (balanced: {figures['balanced_accuracy_mean']:.1f}%; "
        f"the commonest class is {figures['majority_accuracy']:.1f}%)."
    )
    return figures


def _draw(run: "Run", folder: RunFolder) -> None:
    from probgraph.plots import classification
    from probgraph.plots.canvas import save_figure

    classes, first = run.plan["classes"], run.folds[0]
    save_figure(
        folder.file("curves.png"), classification.learning_curves([fold["history"] for fold in run.folds])
    )
    save_figure(folder.file("confusion.png"), classification.confusion_matrix(run.confusion, classes))
    if first["activity"]:
        # Each fold has maps of its own, so their cells cannot be averaged.
        title = "Mean lattice activity of the first fold's test graphs"
        save_figure(
            folder.file("heatmaps.png"), classification.class_heatmaps(first["activity"], classes, title)
        )

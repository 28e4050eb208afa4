"""``probgraph map``: a GTM of a table."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from probgraph.cli.common import DATA_FILE, MODEL_FILE, Device, Out, Overwrite, RunFolder, Seed, say
from probgraph.errors import InputError

if TYPE_CHECKING:
    from probgraph.estimators.gtm import GTM
    from probgraph.files.tables import Table

_PLANES = 16
# Many rows on one node make the search for neighbours quadratic.
_MAX_NEIGHBOR_ROWS = 100_000


def map_table(
    table: Annotated[
        Path, typer.Argument(help="CSV, TSV, Parquet, xlsx or npy, with one row for each item.")
    ],
    label: Annotated[str | None, typer.Option(help="Column that colours the map. It is not fitted.")] = None,
    id: Annotated[str | None, typer.Option(help="Column of row names.")] = None,
    weight: Annotated[str | None, typer.Option(help="Column that says how often each row counts.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="Column to leave out. Can be repeated.")] = None,
    standardize: Annotated[bool, typer.Option(help="Give each column unit variance.")] = True,
    grid: Annotated[str, typer.Option(help="Nodes of the lattice. One number gives a line.")] = "20x20",
    basis: Annotated[str, typer.Option(help="Basis functions. More let the map bend more.")] = "8x8",
    basis_width: Annotated[float, typer.Option(help="Their width, in units of their spacing.")] = 1.0,
    regularization: Annotated[str, typer.Option(help="The weights' prior precision, or auto.")] = "auto",
    search: Annotated[
        bool, typer.Option("--search", help="Choose grid and basis by held-out likelihood.")
    ] = False,
    max_iter: Annotated[int, typer.Option(min=1, help="Most iterations of the fit.")] = 200,
    sep: Annotated[
        str | None, typer.Option(help="Separator of a text file.", show_default="detected")
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="Decimal mark.", show_default="detected")] = None,
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Lay a table's rows out on a two-dimensional map."""
    from probgraph.estimators.gtm import GTM
    from probgraph.files.archive import write_archive
    from probgraph.models.lattice import check_lattice

    gtm = GTM(
        _shape("--grid", grid),
        _shape("--basis", basis),
        basis_width,
        _regularization(regularization),
        standardize=standardize,
        max_iter=max_iter,
        device=device,
        random_state=seed,
        progress=True,
    )
    check_lattice(gtm.grid, gtm.basis, basis_width)
    folder = RunFolder(out, "map", overwrite)
    data = _read(table, label=label, id=id, ignore=ignore or (), sep=sep, decimal=decimal)
    weights = None if weight is None else _take_weights(table, data, weight)
    gtm, figures = _fit(gtm, data, weights, search)

    gtm.save(folder.file(MODEL_FILE))
    fitted = {"rows": data.features.to_numpy(), "ids": data.ids, "columns": list(data.features)}
    write_archive(folder.file(DATA_FILE), fitted | ({} if weights is None else {"weights": weights}))
    figures |= _place(gtm, data, folder, weights)
    _draw_map_itself(gtm, data, weights, folder)
    columns = {"label": label, "id": id, "weight": weight, "ignore": ignore or []}
    folder.finish({"table": table, **columns, "search": search, "seed": seed, **gtm.get_params()}, figures)


def predict_with(estimator: Any, source: Path | None, folder: RunFolder, **options: Any) -> dict[str, Any]:
    """Place new rows on a saved map or landscape. ``options`` are label, id, sep and decimal."""
    if source is None:
        raise InputError("A map needs a table of rows to place: probgraph predict MODEL TABLE.")
    gtm = getattr(estimator, "map_", estimator)
    names = getattr(gtm, "feature_names_in_", None)
    reading = {name: options.get(name) for name in ("label", "id", "sep", "decimal")}
    data = _read(source, columns=None if names is None else list(names), **reading)
    figures = _place(gtm, data, folder)
    if gtm is not estimator:
        _write_predictions(estimator, data, folder)
    return figures


def _shape(option: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.lower().replace("×", "x").replace(",", "x").split("x"))
    except ValueError:
        raise InputError(f"{option} must look like 20x20, or 50 for a line; got {text!r}.") from None


def _regularization(text: str) -> float | str:
    try:
        if text == "auto" or float(text) > 0:
            return text if text == "auto" else float(text)
    except ValueError:
        pass
    raise InputError(f"--regularization must be a positive number or auto; got {text!r}.")


def _read(path: Path, **options: Any) -> "Table":
    from probgraph.files.tables import read_table

    data = read_table(path, **options)
    for note in data.notes:
        say(note)
    return data


def _take_weights(path: Path, data: "Table", name: str) -> Any:
    from probgraph.files.tables import find_column

    weights = data.features.pop(find_column(path, data.features, name))
    if not (weights >= 0).all() or data.features.empty:
        raise InputError(
            f"--weight {name} needs a number of at least 0 in every row, and other columns to map."
        )
    say(f"Column {weights.name!r} gives the rows' weights, and is not mapped.")
    return weights.to_numpy()


def _fit(gtm: "GTM", data: "Table", weights: Any, search: bool) -> tuple["GTM", dict[str, Any]]:
    from sklearn.exceptions import ConvergenceWarning

    if len(data.features) < 2:
        raise InputError("A map needs at least two rows.")
    figures: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # said below, in the command's own terms
        if search:
            result = gtm.search(data.features, sample_weight=weights)
            gtm, tried = result.best_estimator_, result.cv_results_
            figures["search"] = []
            for settings, score in zip(tried["params"], tried["mean_test_score"], strict=True):
                figures["search"].append({**settings, "held_out_log_density": score})
                say(f"{_describe(**settings)}: held-out log density {score:.3f}")
        else:
            gtm.fit(data.features, sample_weight=weights)
    ending = "converged after" if gtm.converged_ else "still improving (raise --max-iter) after"
    columns = "standardised" if gtm.standardize else "raw"
    lattice = _describe(gtm.model_.grid, gtm.model_.basis)
    say(f"Fitted {lattice} to {columns} columns: {ending} {gtm.n_iter_} iterations.")
    if gtm._has_collapsed():
        say(
            "The map shrank to a point: the rows are too few, or too much like noise, to support one. "
            "Try --basis 2x2 --regularization 0.1."
        )
    return gtm, figures | {
        "elbo": gtm.history_[-1],
        "iterations": gtm.n_iter_,
        "converged": gtm.converged_,
        "regularization": gtm.regularization_,
    }


def _describe(grid: tuple[int, ...], basis: tuple[int, ...]) -> str:
    return f"{'x'.join(map(str, grid))} nodes and {'x'.join(map(str, basis))} bases"


def _rows_for(estimator: Any, data: "Table") -> Any:
    return data.features if hasattr(estimator, "feature_names_in_") else data.features.to_numpy()


def _place(gtm: "GTM", data: "Table", folder: RunFolder, weights: Any = None) -> dict[str, Any]:
    """Write the rows' tables and the picture of them."""
    import numpy as np
    import pandas as pd

    from probgraph.files.writing import write_csv
    from probgraph.plots import maps
    from probgraph.plots.canvas import save_figure

    def planar(places: np.ndarray, suffix: str = "") -> dict[str, Any]:
        return {f"x{suffix}": places[:, 0], f"y{suffix}": places[:, 1] if places.shape[1] == 2 else 0.0}

    rows = _rows_for(gtm, data)
    means, scores = np.asarray(gtm.transform(rows)), gtm.score_samples(rows)
    write_csv(folder.file("coordinates.csv"), pd.DataFrame({"id": data.ids, **planar(means)}))
    doubt = planar(gtm.lattice_[gtm.predict(rows)], "_mode") | planar(gtm.position_std(rows), "_std")
    write_csv(folder.file("uncertainty.csv"), pd.DataFrame({"id": data.ids, **doubt, "log_density": scores}))
    if data.features.isna().any(axis=None):
        filled = pd.DataFrame(gtm.impute(rows), columns=data.features.columns)
        filled.insert(0, "id", data.ids, allow_duplicates=True)
        write_csv(folder.file("imputed.csv"), filled)
    save_figure(folder.file("map.png"), maps.plot_means(gtm, rows, data.labels))

    figures = {
        "rows": len(means),
        "columns": rows.shape[1],
        "log_density": np.average(scores, weights=weights),
    }
    say(f"Mean log density of a row: {figures['log_density']:.3f}.")
    if data.labels is not None and maps.as_measurements(data.labels) is None:
        labels = np.array(data.labels, dtype=object)
        if 1 < (known := labels != "").sum() <= _MAX_NEIGHBOR_ROWS:
            errors = figures["nearest_neighbor_errors"] = _neighbor_errors(means[known], labels[known])
            say(f"{errors:,} of {known.sum():,} rows have a nearest neighbour with another label.")
    return figures


def _neighbor_errors(places: Any, labels: Any) -> int:
    from sklearn.neighbors import NearestNeighbors

    nearest = NearestNeighbors(n_neighbors=1).fit(places).kneighbors(return_distance=False)[:, 0]
    return int((labels[nearest] != labels).sum())


def _draw_map_itself(gtm: "GTM", data: "Table", weights: Any, folder: RunFolder) -> None:
    import numpy as np

    from probgraph.plots import maps
    from probgraph.plots.canvas import save_figure

    save_figure(folder.file("density.png"), maps.plot_density(gtm, data.features, weights))
    save_figure(folder.file("magnification.png"), maps.plot_magnification(gtm))
    variation = gtm.centers_.std(0) / gtm.model_.scale.cpu().numpy()
    if len(variation) > _PLANES:
        say(f"features.png shows the {_PLANES} columns that vary most across the map.")
    shown = np.sort(np.argsort(-variation)[:_PLANES]).tolist()
    save_figure(folder.file("features.png"), maps.plot_features(gtm, shown)[0])


def _write_predictions(landscape: Any, data: "Table", folder: RunFolder) -> None:
    import numpy as np
    import pandas as pd

    from probgraph.files.writing import write_csv

    rows = _rows_for(landscape, data)
    table = {"id": data.ids, "in_domain": landscape.in_domain(rows)}
    if hasattr(landscape, "classes_"):
        table["prediction"] = landscape.predict(rows)
        table |= {
            f"p_{name}": p
            for name, p in zip(landscape.classes_, landscape.predict_proba(rows).T, strict=True)
        }
    else:
        for name, values in zip(("prediction", "std"), landscape.predict(rows, return_std=True), strict=True):
            table |= (
                {name: values} if values.ndim == 1 else {f"{name}_{t}": v for t, v in enumerate(values.T)}
            )
    write_csv(folder.file("predictions.csv"), pd.DataFrame(table))
    say(f"{np.sum(table['in_domain']):,} of {len(rows):,} rows lie in the applicability domain.")

"""probgraph diagnose"""

from pathlib import Path
from typing import Annotated, Any

import typer

from probgraph.cli.common import (
    DATA_FILE,
    DIAGNOSIS_FILES,
    MODEL_FILE,
    Device,
    Overwrite,
    Seed,
    Staging,
    describe_run,
    say,
)
from probgraph.errors import InputError


def diagnose(
    run_dir: Annotated[Path, typer.Argument(help="A folder written by map or communities.")],
    method: Annotated[str, typer.Option(help="vi is quick; mcmc is the reference.")] = "vi",
    draws: Annotated[int, typer.Option(min=50, help="Draws for each chain.")] = 1000,
    chains: Annotated[int, typer.Option(min=2)] = 2,
    warmup: Annotated[int, typer.Option(min=1, help="MCMC steps discarded from each chain.")] = 500,
    out: Annotated[Path | None, typer.Option(help="Folder for the results.", show_default="RUN_DIR")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draw from a fit's posterior, check it, and write posterior.nc and report.html."""
    if not (run_dir / MODEL_FILE).is_file():
        raise InputError(f"{run_dir} holds no {MODEL_FILE}. Give a folder written by map or communities.")
    out = out or run_dir
    if not overwrite and any((out / name).exists() for name in DIAGNOSIS_FILES):
        raise InputError(f"{out} already holds a diagnosis. Give another --out, or --overwrite.")
    folder = Staging(out)
    posterior_file, report_file, result_file = map(folder.file, DIAGNOSIS_FILES)

    from probgraph import diagnostics, load
    from probgraph.files.writing import atomic_path, write_json
    from probgraph.inference.arviz_compat import netcdf_bytes

    estimator = load(run_dir / MODEL_FILE, device=device)
    data = _fitted_data(estimator, run_dir)
    settings = {"method": method, "draws": draws, "chains": chains, "warmup": warmup}
    say(f"Read the {type(estimator).__name__} in {run_dir}. Taking {chains} × {draws} draws by {method}.")
    posterior = estimator.sample_posterior(data, **settings, random_state=seed, progress=True)
    diagnosis = diagnostics.diagnose(estimator, posterior, random_state=seed)

    with atomic_path(posterior_file) as temporary:
        temporary.write_bytes(netcdf_bytes(posterior))
    diagnosis.write_html(report_file, title=f"Diagnostics of {run_dir.resolve().name}")
    findings = [finding._asdict() for finding in diagnosis.findings]
    figures = {"passed": diagnosis.passed, "findings": findings}
    write_json(result_file, describe_run("diagnose", {**settings, "seed": seed}, figures))
    say(diagnosis.verdict)
    for finding in diagnosis.findings:
        say(
            f"  {'ok     ' if finding.passed else 'PROBLEM'} {finding.topic}: {finding.text} {finding.advice}".rstrip()
        )
    folder.commit()


def _fitted_data(estimator: Any, run_dir: Path) -> Any:
    import pandas as pd

    from probgraph import GTM, OSBM
    from probgraph.files.archive import read_archive
    from probgraph.models import WeightedRows

    if isinstance(estimator, OSBM):
        return estimator.data_
    if not isinstance(estimator, GTM):
        raise InputError(
            f"{run_dir} holds a {type(estimator).__name__}; diagnose takes runs of map and communities."
        )
    saved = read_archive(run_dir / DATA_FILE)
    if "rows" not in saved:
        raise InputError(f"{run_dir / DATA_FILE} does not hold the rows of a map.")
    table = pd.DataFrame(saved["rows"], index=saved["ids"], columns=saved["columns"])
    return WeightedRows(table, saved["weights"]) if "weights" in saved else table

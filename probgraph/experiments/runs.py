"""A run's results, and the folder that keeps them. docs/classification.md describes its files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from probgraph.errors import InputError
from probgraph.files.writing import write_csv, write_json, write_text

FORMAT_VERSION = 1
PLAN_FILE = "run.json"
_FOLDS = "folds"
_LOCK = ".lock"
_OUTPUTS = (
    "folds.csv",
    "predictions.csv",
    "result.json",
    "curves.png",
    "confusion.png",
    "heatmaps.png",
    "model.probgraph",
)
_SCORES = ("repeat", "fold", "accuracy", "balanced_accuracy", "validation_accuracy", "validation_loss")


@dataclass
class Run:
    plan: dict[str, Any]
    """What decides the results: the model, its settings, the seed, and digests of the data and the splits."""
    folds: list[dict[str, Any]] = field(default_factory=list)
    """Each finished fold's scores, predictions, settings and learning curves."""
    path: Path | None = None

    @property
    def table(self) -> pd.DataFrame:
        """One row a fold, with accuracies in percent. It holds no times, so equal runs have equal tables."""
        return pd.DataFrame(
            {
                **{name: fold[name] for name in _SCORES},
                "test_graphs": len(fold["test"]),
                **{f"{phase['name'].replace(' ', '')}_epochs": _epochs(phase) for phase in fold["history"]},
            }
            for fold in self.folds
        )

    @property
    def accuracy_mean(self) -> float:
        return float(np.mean([fold["accuracy"] for fold in self.folds]))

    @property
    def accuracy_std(self) -> float:
        """Over all folds of all repeats, dividing by their number."""
        return float(np.std([fold["accuracy"] for fold in self.folds]))

    @property
    def predictions(self) -> pd.DataFrame:
        """One row for each test graph of each fold. ``index`` is its position in the data, from 0."""
        classes = np.array(self.plan["classes"], dtype=object)
        parts = [
            {
                "repeat": fold["repeat"],
                "fold": fold["fold"],
                "index": fold["test"],
                "graph": fold["ids"] or fold["test"],
                "label": classes[fold["truth"]],
                "predicted": classes[fold["predicted"]],
                **{
                    f"p_{name}": p
                    for name, p in zip(classes, np.transpose(fold["probabilities"]), strict=True)
                },
            }
            for fold in self.folds
        ]
        return pd.concat(map(pd.DataFrame, parts), ignore_index=True)

    @property
    def confusion(self) -> np.ndarray:
        """Counts of test graphs, by true class (rows) and predicted class."""
        counts = np.zeros((len(self.plan["classes"]),) * 2, dtype=int)
        for fold in self.folds:
            np.add.at(counts, (fold["truth"], fold["predicted"]), 1)
        return counts

    def add(self, fold: dict[str, Any]) -> None:
        text = json.dumps(fold)
        if self.path is not None:
            write_text(self.path / _FOLDS / f"repeat{fold['repeat']}-fold{fold['fold']}.json", text + "\n")
        self.folds = _in_order([*self.folds, json.loads(text)])

    def write_tables(self) -> None:
        if self.path is not None and self.folds:
            write_csv(self.path / "folds.csv", self.table)
            write_csv(self.path / "predictions.csv", self.predictions)


class FoldsFailed(RuntimeError):
    """Some folds failed. ``run`` holds the others, and ``errors`` maps each (repeat, fold) to its exception."""

    def __init__(self, run: Run, errors: dict[tuple[int, int], BaseException]) -> None:
        self.run, self.errors = run, errors
        lines = [
            f"{len(errors)} of {run.plan['n_folds']} folds failed; the {len(run.folds)} that finished are kept."
        ]
        for (repeat, fold), error in sorted(errors.items()):
            cause = str(error).strip().partition("\n")[0]
            lines.append(f"Repeat {repeat}, fold {fold}: {type(error).__name__}: {cause}")
        super().__init__("\n".join(lines))


def _epochs(phase: dict[str, Any]) -> int:
    return len(next(iter(phase["curves"].values())))


def _in_order(folds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(folds, key=lambda fold: (fold["repeat"], fold["fold"]))


def load_run(path: str | os.PathLike[str]) -> Run:
    """The finished folds in a folder that `cross_validate` or ``probgraph classify`` wrote."""
    path = Path(path)
    if not (path / PLAN_FILE).is_file():
        raise InputError(f"{path} is not the folder of a classification run: it has no {PLAN_FILE}.")
    plan = _read(path / PLAN_FILE, "format", "Restore it, or start again in another folder.")
    if plan["format"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {plan['format']}, and this probgraph reads {FORMAT_VERSION}. Upgrade probgraph."
        )
    files = (path / _FOLDS).glob("repeat*-fold*.json")
    return Run(
        plan,
        _in_order([_read(file, "accuracy", "Delete it to run that fold again.") for file in files]),
        path,
    )


def _read(path: Path, key: str, advice: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        content = None
    if not (isinstance(content, dict) and key in content):
        raise InputError(f"{path} is damaged. {advice}")
    return content


@contextmanager
def open_run(out: str | os.PathLike[str] | None, plan: dict[str, Any], overwrite: bool) -> Iterator[Run]:
    """Start a run in ``out``, or take up the one there if it has the same plan. One process holds it at a time."""
    plan = json.loads(json.dumps({"format": FORMAT_VERSION, **plan}))
    if out is None:
        yield Run(plan)
        return
    path = Path(out)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give a folder for the results.")
    is_run = (path / PLAN_FILE).exists()
    if not is_run and (path / "result.json").exists():
        raise InputError(f"{path} holds the results of another command. Give another --out.")
    if not (is_run or overwrite) and any(not file.name.startswith(".") for file in path.glob("*")):
        raise InputError(
            f"{path} is not empty, and holds no run to resume. Give another --out, or --overwrite."
        )
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is working in {path}. Wait for it, or give another --out.") from None
    with held:
        if overwrite:
            # The plan goes last, so that no old fold is ever left under a new one.
            for file in (
                *(path / _FOLDS).glob("repeat*-fold*.json"),
                *map(path.joinpath, (*_OUTPUTS, PLAN_FILE)),
            ):
                file.unlink(missing_ok=True)
        if not (path / PLAN_FILE).exists():
            write_json(path / PLAN_FILE, plan)
        run = load_run(path)
        if differences := _differences(run.plan, plan):
            raise InputError(
                f"{path} holds a run with {'; '.join(differences[:3])}. Give another --out, or --overwrite."
            )
        yield run


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old.get("data") != new["data"]:
        return ["other data"]
    old, new = ({**plan, **plan.get("settings", {})} for plan in (old, new))
    # The preset is only a name for its settings.
    changed = [name for name in new if name not in ("preset", "settings") and old.get(name) != new[name]]
    told = [f"{name} = {old.get(name)}, not {new[name]}" for name in changed if name != "splits"]
    return told or ["other splits"] * bool(changed)

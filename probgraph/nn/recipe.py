"""The settings of a graph classifier, the presets, and the paper's search space."""

import difflib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from probgraph.errors import InputError, check_choice
from probgraph.models.gtm_weights import check_regularization
from probgraph.models.lattice import check_lattice

MODELS = ("gtm", "som", "pooling", "gin", "blind")
MAX_HIDDEN = 2048
MAX_LATTICE_NODES = 10_000


@dataclass(frozen=True)
class Recipe:
    """The defaults are the preset ``paper``. docs/classifier.md describes each setting."""

    training: str = "phases"
    hidden: int = 50
    mlp_depth: int = 3
    dropout: float = 0.5
    standardize: bool = True
    grid: tuple[int, ...] = (15, 20)
    basis: tuple[int, ...] = (12, 12)
    basis_width: float = 1.0
    regularization: float | str = 0.1
    map_start: str = "pca"
    map_rows: int = 30_000
    map_tol: float = 0.1
    epochs: int = 500
    patience: int = 25
    monitor: str = "loss"
    batch_size: int = 32
    pretrain_rate: float = 5e-4
    readout_rate: float = 5e-4
    finetune_rate: float = 1e-4
    cycles: int = 5
    rate: float = 4e-3
    sharpness: float = 3.0
    smoothing: float = 0.1
    weight_decay: float = 5e-4
    validation_fraction: float = 0.1
    search: int = 0

    def __post_init__(self) -> None:
        for name, (kind, allows, wording) in _RANGES.items():
            value = getattr(self, name)
            is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
            if not (is_number and math.isfinite(value) and allows(value)):
                raise InputError(f"{name} must be {wording}; got {value!r}.")
            object.__setattr__(self, name, kind(value))
        check_choice("training", self.training, _ONLY_FOR)
        check_choice("standardize", self.standardize, (True, False))
        check_choice("map_start", self.map_start, ("pca", "random"))
        check_choice("monitor", self.monitor, ("loss", "accuracy"))
        check_regularization(self.regularization, "point")
        grid, basis = check_lattice(self.grid, self.basis, self.basis_width)
        if math.prod(grid) > MAX_LATTICE_NODES:
            raise InputError(
                f"grid={grid} is past a classifier's limit of {MAX_LATTICE_NODES:,} lattice nodes."
            )
        object.__setattr__(self, "grid", grid)
        object.__setattr__(self, "basis", basis)


_Range = tuple[type, Callable[[Any], bool], str]


def _whole(least: int, most: float = math.inf) -> _Range:
    wording = (
        f"a whole number from {least} to {most}" if most < math.inf else f"a whole number, at least {least}"
    )
    return int, lambda value: least <= value <= most, wording


_POSITIVE: _Range = float, lambda value: value > 0, "a positive number"
_NOT_NEGATIVE: _Range = float, lambda value: value >= 0, "zero or a positive number"
_SHARE: _Range = float, lambda value: 0 <= value < 1, "at least 0 and below 1"
_RANGES: dict[str, _Range] = {
    "hidden": _whole(1, MAX_HIDDEN),
    "mlp_depth": _whole(1, 50),
    "dropout": _SHARE,
    "basis_width": _POSITIVE,
    "map_rows": _whole(100),
    "map_tol": _NOT_NEGATIVE,
    "epochs": _whole(1),
    "patience": _whole(1),
    "batch_size": _whole(2),
    "pretrain_rate": _POSITIVE,
    "readout_rate": _POSITIVE,
    "finetune_rate": _POSITIVE,
    "cycles": _whole(1, 30),
    "rate": _POSITIVE,
    "sharpness": _POSITIVE,
    "smoothing": _SHARE,
    "weight_decay": _NOT_NEGATIVE,
    "validation_fraction": (float, lambda value: 0 < value < 1, "between 0 and 1"),
    "search": _whole(0),
}
SETTINGS = tuple(field.name for field in fields(Recipe))
_ONLY_FOR = {
    "phases": ("pretrain_rate", "readout_rate", "finetune_rate"),
    "cycles": ("cycles", "rate", "sharpness", "smoothing"),
}

PRESETS: dict[str, dict[str, Any]] = {
    "tuned": {
        "training": "cycles",
        "hidden": 48,
        "mlp_depth": 2,
        "dropout": 0.15,
        "grid": (8, 8),
        "basis": (5, 5),
        "map_rows": 4000,
        "epochs": 124,
        "weight_decay": 0.02,
    },
    "paper": {},
    # Table 1 of the paper.
    "paper:PTC_MR": {"grid": (15, 20), "mlp_depth": 1, "regularization": 0.01, "hidden": 30},
    "paper:NCI1": {"grid": (15, 20), "mlp_depth": 5, "regularization": 0.1, "hidden": 50},
    "paper:PROTEINS": {"grid": (11, 16), "mlp_depth": 1, "regularization": 0.01, "hidden": 20},
    "paper:DD": {"grid": (12, 17), "mlp_depth": 3, "regularization": 0.1, "hidden": 50},
    "paper:ENZYMES": {"grid": (15, 20), "mlp_depth": 3, "regularization": 0.1, "hidden": 50},
}

# Table 3 of the paper. Its third width is σ = 1 on the lattice, whatever the spacing of the bases.
_UNIT_SIGMA = "unit"
_SEARCH_SPACE: dict[str, tuple] = {
    "grid": ((10, 15), (11, 16), (13, 18), (15, 20), (20, 25)),
    "basis": ((8, 8), (12, 12), (18, 18)),
    "basis_width": (1.0, 2.0, _UNIT_SIGMA),
    "regularization": (10.0, 1.0, 0.0, 0.1, 0.01, "1/beta"),
    "mlp_depth": (1, 3, 5),
    "hidden": (20, 30, 50),
}
_SEARCHED = {"gtm": tuple(_SEARCH_SPACE), "som": ("grid", "mlp_depth", "hidden")}


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise InputError(f"Unknown setting {name!r}. {hint}")


def resolve_recipe(preset: str, given: Mapping[str, Any]) -> Recipe:
    check_choice("preset", preset, PRESETS)
    check_names(given, SETTINGS)
    recipe = Recipe(**{**PRESETS[preset], **given})
    for training, names in _ONLY_FOR.items():
        # A value that is not changed passes, so that a fit's settings_ can be given again.
        for name in names:
            if training != recipe.training and getattr(recipe, name) != getattr(Recipe, name):
                preset = "paper" if training == "phases" else "tuned"
                raise InputError(
                    f"{name} is for training in {training}, as the preset {preset!r} does; this fit trains in "
                    f"{recipe.training}, and takes {', '.join(_ONLY_FOR[recipe.training])}."
                )
    return recipe


def draw_recipes(recipe: Recipe, model: str, fixed: Iterable[str], seed: int) -> list[Recipe]:
    """Up to ``recipe.search`` distinct draws from Table 3, over the settings that are free and matter to the model."""
    names = [name for name in _SEARCHED.get(model, ("mlp_depth", "hidden")) if name not in set(fixed)]
    combinations = list(itertools.product(*(_SEARCH_SPACE[name] for name in names)))
    recipes = []
    for index in np.random.default_rng(seed).permutation(len(combinations))[: recipe.search]:
        drawn = dict(zip(names, combinations[index], strict=True))
        if drawn.get("basis_width") == _UNIT_SIGMA:
            drawn["basis_width"] = (drawn.get("basis", recipe.basis)[0] - 1) / 2
        recipes.append(replace(recipe, **drawn))
    return recipes or [recipe]

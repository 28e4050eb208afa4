"""The settings of ``classify``: a preset, under a TOML file, under the flags."""

import re
import tomllib
from pathlib import Path
from typing import Any

from probgraph.errors import InputError

RUN_DEFAULTS = {"folds": 10, "repeats": 1, "splits": None, "seed": 0}


def merge_settings(config: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The run's keys, and those of `GraphClassifier` that were given. A flag that is None was not given."""
    from probgraph.nn.recipe import SETTINGS, check_names

    from_file = _read_toml(config) if config else {}
    check_names(from_file, ("model", "preset", "node_features", "class_weight", *RUN_DEFAULTS, *SETTINGS))
    if config and "splits" in from_file:
        from_file["splits"] = config.parent / str(from_file["splits"])
    given = {**from_file, **{name: value for name, value in flags.items() if value is not None}}
    for name, parse in _PARSERS.items():
        if isinstance(given.get(name), str):
            given[name] = parse(name, given[name])
    return {**RUN_DEFAULTS, **given}


def _read_toml(path: Path) -> dict[str, Any]:
    from probgraph.files.cells import existing_file, open_text

    try:
        with open_text(existing_file(path)) as file:
            content = tomllib.loads(file.read())
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    return {name.replace("-", "_"): value for name, value in content.items()}


def _shape(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([xX×,]\d+)?", text):
        raise InputError(f"{name} must look like 15x20; got {text!r}.")
    sizes = tuple(map(int, re.findall(r"\d+", text)))
    return sizes * 2 if name == "basis" and len(sizes) == 1 else sizes


def _number_or_word(name: str, text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


_PARSERS = {
    "grid": _shape,
    "basis": _shape,
    "regularization": _number_or_word,
    "node_features": lambda name, text: [part.strip() for part in text.split(",")],
}

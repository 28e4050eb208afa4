"""The saved-model format: one safetensors file of arrays and a JSON description. See docs/files.md."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from probgraph.errors import InputError
from probgraph.files.writing import atomic_path

FORMAT_VERSION = 1
_DESCRIPTION = "description"


def write_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Save nested dicts, lists, tuples, scalars, arrays and tensors. Tensors come back on the CPU."""
    arrays: dict[str, np.ndarray] = {}
    description = json.dumps(_encode(content, arrays)).encode()
    arrays[_DESCRIPTION] = np.frombuffer(description, dtype=np.uint8)
    with atomic_path(path) as temporary:
        temporary.write_bytes(save(arrays, metadata={"probgraph": str(FORMAT_VERSION)}))


def read_archive(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file.")
    try:
        with safe_open(os.fspath(path), framework="numpy") as file:
            version = (file.metadata() or {}).get("probgraph", "")
            if not version.isdecimal():
                raise InputError(f"{path} was not saved by probgraph.")
            if int(version) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this probgraph reads up to "
                    f"{FORMAT_VERSION}. Upgrade probgraph."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _decode(json.loads(arrays[_DESCRIPTION].tobytes()), arrays)
    except (SafetensorError, KeyError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is cut short, damaged, or not a probgraph model.") from error


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"tensor": _encode(value.detach().cpu().numpy(), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {"array": name}
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OU":
        return {"objects" if value.dtype.kind == "O" else "strings": _encode(value.tolist(), arrays)}
    raise InputError(
        f"A {type(value).__name__} cannot be saved. Ids, labels and settings must be text, numbers "
        "or tuples of those."
    )


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, encoded),) = value.items()
    return {
        "tuple": tuple,
        "dict": dict,
        "tensor": torch.from_numpy,
        "array": arrays.__getitem__,
        "objects": lambda items: np.fromiter(items, dtype=object, count=len(items)),
        "strings": lambda items: np.array(items, dtype=str),
    }[kind](_decode(encoded, arrays))  # type: ignore[operator]

"""Options, messages and the output folder that the commands share."""

import json
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from rich.console import Console

from probgraph import __version__
from probgraph.errors import InputError

MODEL_FILE = "model.probgraph"
DATA_FILE = "data.probgraph"
RESULT_FILE = "result.json"
DIAGNOSIS_FILES = ("posterior.nc", "report.html", "diagnosis.json")
_PARTIAL = ".partial-"

AT_END = ExitStack()
"""Closed when the command ends, however it ends."""

Out = Annotated[Path | None, typer.Option(help="Folder for the results.", show_default="probgraph-COMMAND")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of all random choices.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in the folder.")]


def say(text: Any) -> None:
    """Print a line or a Rich table. Text is shown as it is, never read as markup."""
    Console(markup=False, highlight=False, emoji=False, soft_wrap=isinstance(text, str)).print(text)


def versions() -> dict[str, str]:
    libraries = ("torch", "pyro-ppl", "torch-geometric", "numpy", "scipy", "scikit-learn", "networkx")
    return {
        "probgraph": __version__,
        "python": python_version(),
        **{name: version(name) for name in libraries},
    }


def describe_run(command: str, settings: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    return {"format": 1, "command": command, **figures, "settings": settings, "versions": versions()}


class Staging:
    """Files written aside and moved in together, so that Ctrl-C or a full disk leaves earlier ones whole."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file; give a folder.")
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._aside = TemporaryDirectory(prefix=_PARTIAL, dir=path)
        AT_END.callback(self._aside.cleanup)
        self._written: list[str] = []

    def file(self, name: str) -> Path:
        """The path at which to write ``name``; it is listed in the closing summary."""
        self._written.append(name)
        return Path(self._aside.name) / name

    def commit(self, outdated: Iterable[Path] = ()) -> None:
        with _interrupts_held():
            for name in dict.fromkeys(self._written):
                (Path(self._aside.name) / name).replace(self.path / name)
            self._aside.cleanup()
            for path in outdated:
                if path.name not in self._written:
                    path.unlink(missing_ok=True)
        say(f"Wrote to {self.path}: {', '.join(self._written)}")


@contextmanager
def _interrupts_held() -> Iterator[None]:
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)


class RunFolder(Staging):
    """The folder of one run. Make it before fitting, so that a refusal costs no work."""

    def __init__(self, out: Path | None, command: str, overwrite: bool) -> None:
        self.path, self.command = out or Path(f"probgraph-{command}"), command
        if not overwrite and any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} is not empty. Give another --out, or --overwrite.")
        if not overwrite and any(self.path.glob(f"{_PARTIAL}*")):
            raise InputError(
                f"Another run is working in {self.path}, or was killed there. Give another --out, or --overwrite."
            )
        self._earlier = self._earlier_files()
        super().__init__(self.path)

    def finish(self, settings: dict[str, Any], figures: dict[str, Any]) -> None:
        """Write result.json, with the figures at its top level, and replace the earlier run's files."""
        from probgraph.files.writing import write_json

        result = describe_run(self.command, settings, figures)
        write_json(self.file(RESULT_FILE), {**result, "files": self._written})
        self.commit(self._earlier)

    def _earlier_files(self) -> list[Path]:
        """What an earlier run wrote here, and its diagnosis, which would describe a model that is gone."""
        try:
            earlier = json.loads((self.path / RESULT_FILE).read_bytes())
            command, names = earlier["command"], [*earlier.get("files", ()), *DIAGNOSIS_FILES]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return []
        if command != self.command:
            raise InputError(
                f"{self.path} holds the results of {command}, not {self.command}. Give another --out."
            )
        return [path for path in self.path.iterdir() if path.name in names]

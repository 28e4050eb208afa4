"""Options, messages and the output folder that the commands share."""

from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Annotated, Any

import typer
from rich.console import Console

from probgraph import __version__
from probgraph.errors import InputError

MODEL_FILE = "model.probgraph"
RESULT_FILE = "result.json"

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


class RunFolder:
    """The folder of one run. Make it before fitting, so that a refusal costs no work."""

    def __init__(self, out: Path | None, command: str, overwrite: bool) -> None:
        self.path = out or Path(f"probgraph-{command}")
        self.command = command
        self._written: list[str] = []
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file; give a folder.")
        if not overwrite and self.path.is_dir() and any(self.path.iterdir()):
            raise InputError(f"{self.path} is not empty. Give another --out, or --overwrite.")
        self.path.mkdir(parents=True, exist_ok=True)

    def file(self, name: str) -> Path:
        """The path at which to write ``name``; it is listed in the closing summary."""
        self._written.append(name)
        return self.path / name

    def finish(self, settings: dict[str, Any], figures: dict[str, Any]) -> None:
        """Write result.json, with the figures at its top level, and list what was written."""
        from probgraph.files.writing import write_json

        result = {
            "format": 1,
            "command": self.command,
            **figures,
            "settings": settings,
            "versions": versions(),
        }
        write_json(self.file(RESULT_FILE), result)
        say(f"Wrote to {self.path}: {', '.join(self._written)}")

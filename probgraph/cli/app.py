"""The ``probgraph`` command."""

import io
import sys

import typer

from probgraph.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def describe() -> None:
    """Probabilistic models for graphs and tables."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # a label that the terminal lacks must not end a run
    try:
        app()
    except (InputError, OSError) as error:
        print(f"probgraph: {error}", file=sys.stderr)
        sys.exit(2)

"""The ``probgraph`` command."""

import sys

import typer

from probgraph.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def describe() -> None:
    """Probabilistic models for graphs and tables."""


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        print(f"probgraph: {error}", file=sys.stderr)
        sys.exit(2)

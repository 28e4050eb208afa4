"""The ``probgraph`` command."""

import io
import sys

import typer

from probgraph.cli.classify import classify
from probgraph.cli.communities import communities
from probgraph.cli.compare import compare
from probgraph.cli.demo import demo
from probgraph.cli.diagnose import diagnose
from probgraph.cli.map import map_table
from probgraph.cli.predict import predict
from probgraph.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command("map")(map_table)
for command in (communities, classify, compare, predict, diagnose):
    app.command()(command)


@app.callback()
def describe() -> None:
    """Probabilistic models for graphs and tables."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:
        print(f"probgraph: {error}", file=sys.stderr)
        sys.exit(2)

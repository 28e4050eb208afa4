"""The ``probgraph`` command."""

import io
import re
import sys
import warnings
from typing import NoReturn

import typer

from probgraph.cli.classify import classify
from probgraph.cli.common import AT_END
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
    # Such a letter is drawn as a box, which a screenful of warnings would not mend.
    warnings.filterwarnings("ignore", r"(?s)Glyph \d+ .* missing from font")
    try:
        with AT_END:
            app()
    except (InputError, OSError) as error:
        _refuse(str(error))
    except (MemoryError, RuntimeError) as error:
        # torch reports its own failed allocations as RuntimeError.
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        _refuse("Out of memory. Use a part of the data, a smaller model, or a larger machine.")


def _refuse(message: str) -> NoReturn:
    print(f"probgraph: {message}", file=sys.stderr)
    sys.exit(2)

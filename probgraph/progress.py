"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from tqdm import tqdm


@contextmanager
def progress_bar(title: str, total: int | None, show: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. The bar appears only on a terminal or in a notebook."""
    console = Console(stderr=True) if show else None
    if console is None or not (console.is_terminal or console.is_jupyter):
        yield lambda: None
        return
    if console.is_jupyter:  # Rich draws there only if ipywidgets is installed
        with tqdm(desc=title, total=total) as text_bar:
            yield text_bar.update
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda: bar.advance(task)

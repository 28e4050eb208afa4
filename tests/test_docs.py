import re
import runpy
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
import typer

from probgraph.cli.app import app
from tests.test_extensions import EXTENSIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in EXTENSIONS]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    plt.close("all")


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_code_in_the_manual_runs(page):
    exec(compile("\n".join(python_blocks(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_examples_run_and_report(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_links_lead_to_a_file_and_its_heading():
    def leads_somewhere(page, file, heading):
        target = page.parent / file if file else page
        if not (heading and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        return heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

    pattern = re.compile(r"\]\(([\w./-]*)#?([\w-]*)\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text(encoding="utf-8"))]
    assert links
    assert not [link for link in links if not leads_somewhere(*link)]


def test_commands_in_the_manual_are_accepted():
    """They need the reader's own files, so they are parsed and not run."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    blocks = re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    lines = re.findall(r"^probgraph (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    commands, seen = typer.main.get_command(app).commands, set()
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
        seen.add(name)
    assert seen == set(commands)


def test_every_page_is_listed_and_every_benchmark_explained():
    readme, benchmarks = (
        (ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/benchmarks.md")
    )
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
    scripts = [
        path
        for path in (ROOT / "benchmarks").glob("*.py")
        if "parse_args" in path.read_text(encoding="utf-8")
    ]
    assert scripts and not [
        path.name for path in scripts if not re.search(rf"benchmarks[/.]{path.stem}\b", benchmarks)
    ]

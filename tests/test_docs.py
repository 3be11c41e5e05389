"""The links, options and source paths in the README and in docs/ exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from gradcast.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = get_command(app).commands
OTHER_PROGRAMS_OPTIONS = {
    "--logs",
    "--rounds",
    "--preload",
    "--nproc-per-node",
    "--nnodes",
    "--node-rank",
    "--master-addr",
}
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links


@for_each_page
def test_options_exist(page):
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    options = {option for parameter in parameters for option in (*parameter.opts, *parameter.secondary_opts)}
    text = re.sub(r"python -m benchmarks\.[^`\n]*", "", page.read_text(encoding="utf-8"))
    mentioned_options = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))
    assert not mentioned_options - options - OTHER_PROGRAMS_OPTIONS - {"--help"}


@for_each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", read_prose(page))
    directories = ROOT, ROOT / "src", ROOT / "src" / "gradcast"
    assert not [path for path in paths if not any((directory / path).exists() for directory in directories)]


def test_every_command_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert not [name for name in COMMANDS if f"gradcast {name}" not in text]

"""The manual's links lead somewhere, and its commands are ones that the trainer takes."""

import re
import shlex

import pytest

from a2c.cli.commands import COMMANDS, parse_command, parse_training_flags
from tests.running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "results" / "README.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_command_parses():
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"(?m)^    .*run_a2c\.py(.*)", text)
    assert len(lines) > 10
    for words in (shlex.split(line, comments=True) for line in lines):
        if words and words[0] in COMMANDS:
            parse_command(words[0], words[1:], "a2c")
        else:
            parse_training_flags(words, "a2c")


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [
        page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme
    ] == []

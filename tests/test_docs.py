"""Links in the Markdown, and mentions of the docs in other files, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_FOLDERS = "benchmarks", "deploy", "disagg", "kernels", "protos"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Its relative links, as written."""
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "## `Run` it, fast?\n```sh\n# comment\n```\n"
        "[1](#run-it-fast) [2](a.md#comment) [3](b.md) [4](a.md) [5](https://example.com)\n"
    )
    assert [link for link in links(page) if not resolves(link, page)] == ["a.md#comment", "b.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {ROOT / link for link in links(readme)} == {readme}


def test_pages_named_in_the_source_exist():
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))
    mentions = {
        mention.decode()
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for mention in re.findall(rb"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
    }
    assert mentions
    assert [mention for mention in mentions if not resolves(mention, ROOT / "README.md")] == []

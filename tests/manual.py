"""The manual's pages, as tests read them."""

import re

from tests.support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page):
    """Each one's language, the file that it is to be added to, and its text."""
    return re.findall(r"(?ms)^```(\w+) ?(\S*)\n(.*?)^```$", page.read_text())


def commands(text):
    """Each with the lines that are shown under it."""
    found = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text)
    return [(line, shown.splitlines()) for line, shown in found]

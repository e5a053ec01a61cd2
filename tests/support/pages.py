"""Read the code blocks of the docs."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


class Block(NamedTuple):
    page: str
    heading: str
    language: str
    text: str


def blocks(page):
    """Yield each fenced block of a page, with the heading that it stands under."""
    heading = ""
    pattern = r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```"
    for match in re.finditer(pattern, page.read_text(), re.MULTILINE | re.DOTALL):
        if match[1]:
            heading = match[1]
        else:
            yield Block(page.name, heading, match[2], match[3])

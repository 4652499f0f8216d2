"""Finds the examples in the manual: every indented or fenced block, but for those fenced as `text`.

A comment on the line before a block can say `<!-- skip: REASON -->`, or `<!-- from: FILE -->` for an excerpt.
"""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    code: str
    output: str | None = None
    skip: str | None = None
    source: str | None = None


def commands(block):
    """Each one's line, text and output. Only a transcript, whose commands follow `$ `, has output."""
    pattern = r"^\$ (.*)\n((?:(?!\$ ).*\n)*)" if block.startswith("$ ") else r"^(?!#)((?:.*\\\n)*.+)$"
    for found in re.finditer(pattern, block, re.MULTILINE):
        yield block.count("\n", 0, found.start()), *found.groups()


def examples_in(page, text):
    previous = ""
    for token in MarkdownIt().parse(text):
        if token.type in ("code_block", "fence") and token.info != "text":
            marks = dict(re.findall(r"<!-- (skip|from): (.*?) -->", previous))
            line, language = token.map[0] + 1 + (token.type == "fence"), token.info or "sh"
            if language == "sh" and not marks:
                yield from (Example(page, line + at, "sh", *parts) for at, *parts in commands(token.content))
            else:
                yield Example(page, line, language, token.content, skip=marks.get("skip"), source=marks.get("from"))
        previous = token.content if token.type == "html_block" else ""


def all_examples():
    return [example for path in PAGES for example in examples_in(str(path.relative_to(ROOT)), path.read_text())]

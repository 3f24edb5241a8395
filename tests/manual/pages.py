"""Read the manual as a Markdown renderer does: its examples, code spans, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from markdown_it import MarkdownIt

from rig.cli import CHECKOUT

_SCRIPT = re.compile(r"(?:\S*/)?scripts/(\w+)\.py")
_SHELLS = ("bash", "sh")


@dataclass(frozen=True)
class Block:
    page: "Page"
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@dataclass(frozen=True)
class Example:
    """One command of this tool. `output` is what the page shows beneath it."""

    page: "Page"
    line: int
    words: tuple[str, ...]
    output: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def has(self, flag):
        return flag in takewhile(lambda word: word != "--", self.words)


class Page:
    def __init__(self, path: Path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        inline = [child for token in tokens for child in token.children or ()]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [token.attrs["href"] for token in inline if token.type == "link_open"]
        self.anchors = {_anchor(tokens[at + 1]) for at, token in enumerate(tokens) if token.type == "heading_open"}
        self.blocks = [
            Block(self, token.map[0] + 1 + (token.type == "fence"), token.info.strip(), token.content)
            for token in tokens
            if token.type in ("fence", "code_block")
        ]
        self.examples = [example for block in self.blocks for example in _examples(block)]

    def __str__(self):
        return self.path.name


def _anchor(heading):
    """As GitHub makes it."""
    title = "".join(token.content for token in heading.children)
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def _examples(block):
    """In a shell block every line is a command. Elsewhere only one after `$ ` is, with its output below it."""
    if block.language in _SHELLS:
        pattern = r"^(?P<typed>(?:.*\\\n)*.+)(?P<output>)"
    else:
        pattern = r"^\$ (?P<typed>(?:.*\\\n)*.+)\n(?P<output>(?:(?!\$ ).*\n)*)"
    for found in re.finditer(pattern, block.text, re.MULTILINE):
        if words := command_in(found["typed"]):
            line = block.line + block.text.count("\n", 0, found.start())
            yield Example(block.page, line, words, found["output"].strip())


def command_in(typed):
    """This tool's words in a line of shell, with the format that it prints by default; empty if it has none."""
    if substituted := re.search(r"\$\((instinct-serve .*)\)", typed):
        typed = substituted[1]
    if not re.search(r"instinct-serve |scripts/\w+\.py", typed):
        return ()
    lexer = shlex.shlex(typed.replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    for at, word in enumerate(words):
        own = tuple(takewhile(lambda word: not re.fullmatch(r"[|&;<>]+", word), words[at + 1 :]))
        if word == "instinct-serve":
            return (*own[:1], "--format", "text", *own[1:])
        if script := _SCRIPT.fullmatch(word):
            return own if script[1] == "serve" else (script[1].replace("_", "-"), *own)
    return ()


def shows(shown, printed):
    """Whether a page's output is what was printed, however it is folded. `...` stands for any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return bool(re.fullmatch(".*".join(parts), " ".join(printed.split())))


PAGES = [Page(path) for pattern in ("*.md", "docs/*.md") for path in sorted(CHECKOUT.glob(pattern))]
BLOCKS = [block for page in PAGES for block in page.blocks]
EXAMPLES = [example for page in PAGES for example in page.examples]

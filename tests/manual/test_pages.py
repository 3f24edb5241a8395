"""The manual's links lead somewhere, and it covers the product."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from instinct_serve.cli.parser import COMMANDS
from manual.pages import EXAMPLES, PAGES
from rig.cli import CHECKOUT

BY_PATH = {page.path: page for page in PAGES}
README, SKILL = BY_PATH[CHECKOUT / "README.md"], BY_PATH[CHECKOUT / "SKILL.md"]
_WRITTEN_BY_SYNC = "data/recipes_cache.json"


def targets(page):
    for link in page.links:
        if not (parts := urlsplit(link)).scheme:
            yield link, (page.path.parent / unquote(parts.path)).resolve() if parts.path else page.path, parts.fragment


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_and_anchors_lead_somewhere(page):
    broken = [
        link
        for link, path, anchor in targets(page)
        if not path.exists() or (anchor and anchor not in BY_PATH[path].anchors)
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_files_that_a_page_names_exist(page):
    named = {span for span in page.spans if re.fullmatch(r"(data|tests|scripts|docs|\.ci)/[\w./-]+", span)}
    assert [name for name in named - {_WRITTEN_BY_SYNC} if not (CHECKOUT / name).exists()] == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [README]
    for page in reached:
        reached += {BY_PATH[path] for _, path, _ in targets(page) if path in BY_PATH} - set(reached)
    assert [str(page) for page in PAGES if page not in reached] == []


def test_the_pages_of_an_installed_skill_link_only_to_what_it_has():
    installed = [page for page in PAGES if page is not README]
    linked = {path.relative_to(CHECKOUT).parts[0] for page in installed for _, path, _ in targets(page)}
    assert linked <= {"SKILL.md", "reference.md", "docs", "data", "scripts"}


def test_every_command_is_in_the_manual():
    shown = {example.words[0] for example in EXAMPLES}
    named = {span.removeprefix("instinct-serve ").partition(" ")[0] for page in PAGES for span in page.spans}
    assert COMMANDS.keys() - shown - named == set()


def test_the_skill_is_under_8_kb():
    assert len(SKILL.text.encode()) < 8000

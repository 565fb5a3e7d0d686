"""The manual is the public surface: what it shows works, and goes on working."""

import importlib
import os
import re
from pathlib import Path

import pytest
import typer.main

import runmgr
from runmgr.cli.main import app
from runmgr.commands.reports import show
from runmgr.config.settings import Settings
from tests.release import releases
from tests.release.examples import blocks, run_page
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
LAST_RELEASE = "format 2"
RELEASED_PAGES = """
    README accelerate checkpoints checks clusters commands configuration data frozen gpu interchange
    keeping lightning loop mirror recipes results scripts solver state trackers transformers trouble
"""
# The steps of CHANGELOG.md that its examples need, by page: a text, and its new form.
UPGRADES = {
    # Variables come back, so the example of a forgotten counter resumes exactly.
    "commands": [
        (
            "console\n$ runmgr rehearse broken   # Exits with status 1.",
            "bash\nrunmgr rehearse broken\n```\n```text",
        )
    ]
}


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def reference(name):
    return (REPOSITORY / f"docs/reference/{name}.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p.read_text())], ids=name_of)
def test_every_example_runs(page):
    run_page(page.read_text())
    if page.stem == "tutorial":
        assert [each["verdict"] for each in show("train")["attempts"]] == [None, "exact"]
        assert show("train.2")["status"] == "finished" and Path("curves.pdf").exists()
    if page.stem == "recipes":
        assert sorted(os.listdir("runs/search")) == ["0", "1", "2"]
        assert [each["ending"] for each in show("search/0")["attempts"]] == ["stopped", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED_PAGES.split())
def test_the_last_releases_examples_still_run(name):
    page = releases.text_of(LAST_RELEASE, "README.md" if name == "README" else f"docs/{name}.md")
    for old, new in UPGRADES.get(name, ()):
        assert old in page
        page = page.replace(old, new)
    run_page(page)


def flags():
    commands = typer.main.get_command(app).commands
    names = {
        name: (p.opts + p.secondary_opts for p in each.params) for name, each in commands.items()
    }
    return {
        name: [set(each) for each in found if each[0][0] == "-"] for name, found in names.items()
    }


def test_the_reference_has_every_command_and_flag_and_no_other():
    rows = re.findall(r"^\| (`[a-z]+[ `].*?) \|(.*)", reference("commands"), re.MULTILINE)
    shown = {
        name: set(re.findall(r"`(--[\w-]+)", rest))
        for cell, rest in rows
        for name in re.findall(r"`(\w+)", cell)
    }
    for name, spellings in flags().items():
        assert all(each & {"--root", *shown[name]} for each in spellings), name
    known = set().union(*(each for spellings in flags().values() for each in spellings))
    assert set().union(*shown.values()) <= known


def test_the_reference_has_every_setting_and_public_name():
    assert all(f"`{name}`" in reference("settings") for name in set(Settings._fields))
    classes = runmgr.Run, runmgr.Checkpoint, runmgr.Solver
    names = {*runmgr.__all__, *(name for each in classes for name in vars(each) if name[0] != "_")}
    assert names <= set(re.findall(r"`(?:runmgr\.)?(\w+)", reference("python")))


@pytest.mark.parametrize("is_released", [False, True])
def test_the_functions_that_the_manual_lists_exist(is_released):
    page = (
        releases.text_of(LAST_RELEASE, "docs/commands.md") if is_released else reference("python")
    )
    rows = page.partition("| module in `runmgr.commands`")[2].splitlines()[2:]
    assert len(rows) > 5
    for modules, functions in (
        [re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in rows
    ):
        for name in modules:
            module = importlib.import_module(f"runmgr.commands.{name}")
            assert all(callable(getattr(module, each)) for each in functions or [name])


def test_the_last_releases_flags_and_settings_remain():
    known = set().union(*(each for spellings in flags().values() for each in spellings))
    commands = releases.text_of(LAST_RELEASE, "docs/commands.md")
    assert set(re.findall(r"`(--[\w-]+)", commands)) - known == {"--help"}
    table = releases.text_of(LAST_RELEASE, "docs/configuration.md").partition("| setting |")[2]
    settings = re.findall(r"^\| `(\w+)`", table.partition("\n\n")[0], re.MULTILINE)
    assert settings and set(settings) <= set(Settings._fields)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            prose = re.sub(r"^```.*?^```", "", target.read_text(), flags=re.DOTALL | re.MULTILINE)
            headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_page_installs_from_pypi_where_runmgr_is_not(page):
    assert not re.search(r"runmgr\[|pip install runmgr", page.read_text())

"""Each page's examples, in order, in one folder. A block that starts with a path is that file."""

import os
import re
import shlex

import pytest

from tests.support import REPOSITORY, cli, in_child, write

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
NEEDED = {name: [name] for name in ("accelerate", "lightning", "transformers")}
NEEDED |= {"trackers": ["wandb"], "interchange": ["transformers", "lightning"]}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "runmgr":
        # Real submissions are in the tests of Slurm.
        cli(arguments[0], *["--dry-run"] * (arguments[0] == "submit"), *arguments[1:])
    elif program != "pip":  # Installing is in the tests of packaging.
        assert os.access(REPOSITORY / program, os.X_OK)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_every_example_runs(page):
    for name in NEEDED.get(page.stem, ()):
        pytest.importorskip(name)
    program = ""
    for language, text in blocks(page):
        if path := re.match(r"# (\S+\.(py|yaml))\n", text):
            write(path[1], text)
        elif language == "python":
            program += text
            in_child(exec, program, {})
        elif language == "bash" and not text.startswith("#!"):  # That one runs on Slurm.
            for line in text.splitlines():
                run_line(line)
        else:
            assert language in ("text", "bash")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

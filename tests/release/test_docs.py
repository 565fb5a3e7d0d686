"""Each page's examples, in order, in one folder.

- A block that starts with a path is that file. Other Python blocks add up to one program.
- Each line of a `bash` block is run. Its comment may ask for Ctrl-C, or give an exit status.
- A `console` block is one command and what it prints. Measured numbers may differ.
"""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys

import pytest
import yaml
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from runmgr import Run
from runmgr.commands.reports import show
from runmgr.config.settings import read_settings
from tests.support import REPOSITORY, in_child, run_main, thorough, write

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
NEEDED = {name: [name] for name in ("accelerate", "lightning", "transformers")}
NEEDED |= {name: ["transformers", "lightning"] for name in ("README", "interchange")}
NEEDED |= {"trackers": ["wandb"], "recipes": ["optuna"], "results": ["matplotlib"]}
# The README's loop is long enough for a person to interrupt.
SHORTER = "range(500)", "range(2)"
CTRL_C_AT = 11


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def python(*arguments):
    sys.argv = list(arguments)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except KeyboardInterrupt:
        sys.exit(130)


def with_ctrl_c(program, *arguments):
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == CTRL_C_AT:
            os.kill(os.getpid(), signal.SIGINT)

    register_optimizer_step_post_hook(count)
    program(*arguments)


def run_line(line):
    """Returns what it printed."""
    name, *arguments = shlex.split(line, comments=True)
    if name in ("runmgr", "python"):
        if arguments[0] == "submit":  # Real submissions are in the tests of Slurm.
            arguments.insert(1, "--dry-run")
        program = run_main if name == "runmgr" else python
        if "# Press Ctrl-C" in line:
            return without_warnings(in_child(with_ctrl_c, program, *arguments, code=130))
        status = re.search(r"# Exits with status (\d+)", line)
        return without_warnings(in_child(program, *arguments, code=int(status[1]) if status else 0))
    if name in ("cp", "mkdir", "mv"):
        subprocess.run([name, *arguments], check=True)
    elif name == "pip":  # Installing is in the tests of packaging.
        extras = re.fullmatch(r"\.(?:\[([\w,]+)\])?", arguments[1])[1] or ""
        declared = re.findall(r"^(\w+) =$", (REPOSITORY / "setup.cfg").read_text(), re.MULTILINE)
        assert set(re.findall(r"\w+", extras)) <= set(declared)
    else:
        assert os.access(REPOSITORY / name, os.X_OK)
    return ""


def without_warnings(result):
    assert not re.search("runmgr: warning|RunWarning", result.err), result.err
    return result.out


def words(text):
    """Without what depends on the hardware or the clock: fractions, times and sizes."""
    return re.sub(r"-?\d+\.\d+(e-?\d+)?|\d+(-\d+-|:\d+:)\d+|\d+ [kMG]?B\b", "#", text).split()


def run_page(page):
    for name in NEEDED.get(page.stem, ()):
        pytest.importorskip(name)
    program = ""
    for language, text in blocks(page):
        if path := re.match(r"# (\S+\.(py|yaml))\n", text):
            write(path[1], text.replace(*SHORTER))
        elif language == "python":
            program += text
            without_warnings(in_child(exec, program, {}))
        elif language == "yaml":
            read_settings(yaml.safe_load(text))
        elif language == "console":
            command, _, shown = text.removeprefix("$ ").partition("\n")
            printed = run_line(command)
            assert words(printed) == words(shown), printed
        elif language == "bash" and not text.startswith("#!"):  # That one runs on Slurm.
            for line in text.splitlines():
                run_line(line)
        else:
            assert language in ("text", "bash")


@pytest.mark.parametrize(
    "page",
    [
        # A rehearsal starts Python six times.
        pytest.param(
            page, id=page.name, marks=[pytest.mark.slow, thorough] * (page.stem == "commands")
        )
        for page in PAGES
        if blocks(page) and page.stem != "recipes"
    ],
)
def test_every_example_runs(page):
    run_page(page)


def test_the_recipes_do_what_they_say():
    run_page(REPOSITORY / "docs/recipes.md")
    folds = [Run(f"runs/folds_fold={fold}_seed0") for fold in range(3)]
    assert len({run.best().metrics["val_loss"] for run in folds}) == 3

    assert sorted(os.listdir("runs/search")) == ["0", "1", "2"]
    assert [each["ending"] for each in show("search/0")["attempts"]] == ["stopped", "finished"]

    assert load_file("ema.safetensors").keys() == {"weight", "bias"}

    fast, careful = Run("runs/fast").metrics(), Run("runs/careful").metrics()
    assert careful[:2] == fast[:2] and careful[-1]["val_loss"] < fast[-1]["val_loss"]

    assert len(show("archive/final")["attempts"]) == 2
    assert Run("archive/final").metrics() == folds[0].metrics()


def test_the_readme_shows_the_sweep_that_the_manual_does():
    (sweep,) = [block for block in blocks(PAGES[0]) if "--sweep" in block[1]]
    assert sweep in blocks(REPOSITORY / "docs/results.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            prose = re.sub(r"^```.*?^```", "", target.read_text(), flags=re.DOTALL | re.MULTILINE)
            headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_installs_from_pypi_where_runmgr_is_not(page):
    assert not re.search(r"runmgr\[|pip install runmgr", page.read_text())

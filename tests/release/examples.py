"""Running the examples of a page of the manual, in order, in one folder.

- A block that starts with a path is that file. Other Python blocks add up to one program.
- Each line of a `bash` block is run. Its comment may ask for Ctrl-C, or give an exit status.
- A `console` block is one command and what it prints. Measured numbers may differ.
"""

import importlib.util
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys

import pytest
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

from runmgr.config.settings import read_settings
from tests.support import REPOSITORY, has_warned, in_child, run_main, write

LIBRARIES = "accelerate", "lightning", "transformers", "wandb", "optuna"
# These loops are long enough for a person to interrupt.
SHORTER = r"(range\(|epochs\(|default=)500", r"\g<1>2"
CTRL_C_AT = 11


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def python(*arguments):
    sys.argv = list(arguments)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except KeyboardInterrupt:
        sys.exit(130)


def with_ctrl_c(program, *arguments):
    os.environ.update(STEPS="")  # Not a variable, which would be state that the resume lacks.

    def count(*_):
        os.environ.update(STEPS=os.environ["STEPS"] + ".")
        if len(os.environ["STEPS"]) == CTRL_C_AT:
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
    if name in ("cp", "mkdir", "mv", "sed"):
        subprocess.run([name, *arguments], check=True)
    elif name == "pip":  # Installing is in the tests of packaging.
        extras = re.fullmatch(r"\.(?:\[([\w,]+)\])?", arguments[1])[1] or ""
        declared = re.findall(r"^(\w+) =$", (REPOSITORY / "setup.cfg").read_text(), re.MULTILINE)
        assert set(re.findall(r"\w+", extras)) <= set(declared)
    else:
        assert os.access(REPOSITORY / name, os.X_OK)
    return ""


def without_warnings(result):
    assert not has_warned(result.err), result.err
    return result.out


def words(text):
    """Without what depends on the hardware or the clock: fractions, times and sizes."""
    return re.sub(r"-?\d+\.\d+(e-?\d+)?|\d+(-\d+-|:\d+:)\d+|\d+ [kMG]?B\b", "#", text).split()


def run_page(page):
    for name in LIBRARIES:
        if any(name in text for _, text in blocks(page)) and not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")
    program = ""
    for language, text in blocks(page):
        if path := re.match(r"# (\S+\.(py|yaml))\n", text):
            write(path[1], re.sub(*SHORTER, text))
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

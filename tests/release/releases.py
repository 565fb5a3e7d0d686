"""The code and the manuals of earlier releases, from git."""

import shutil
import subprocess

import pytest

from tests.support import REPOSITORY

COMMITS = {"format 1": "5ed73c6", "format 2": "c8805ab"}


def _from_git(command, name, *more):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    done = subprocess.run(["git", "-C", REPOSITORY, command, name, *more], capture_output=True)
    if done.returncode:
        pytest.skip(f"git cannot give {name}: {done.stderr.decode().strip()}")
    return done.stdout


def unpack(release, folder):
    """`release` is a format, or a commit."""
    archive = _from_git("archive", COMMITS.get(release, release), "runmgr")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def text_of(release, path):
    return _from_git("show", f"{COMMITS[release]}:{path}").decode()

"""The code of earlier releases, from git."""

import shutil
import subprocess

import pytest

from tests.support import REPOSITORY

COMMITS = {"format 1": "5ed73c6", "format 2": "c8805ab"}


def unpack(release, folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    command = ["git", "-C", REPOSITORY, "archive", COMMITS[release], "runmgr"]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"git cannot give {COMMITS[release]}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

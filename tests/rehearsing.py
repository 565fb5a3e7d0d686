"""`runmgr rehearse`, with its processes forked to spare each the import of torch."""

import io
import runpy
import subprocess
import sys
from types import SimpleNamespace

from runmgr.commands import rehearse as command
from tests.support import Child, expect, in_child, run_main


def _probe(request):
    sys.stdin = io.StringIO(request)
    runpy.run_module("runmgr.commands.rehearsal_probe", run_name="__main__")


def _forked(words, input, env, **options):
    result = in_child(_probe, input, code=None, env=env)
    return subprocess.CompletedProcess(words, result.code, result.out + result.err)


def rehearsal(*words, code=0, env=None):
    def main():
        command.subprocess = SimpleNamespace(run=_forked, PIPE=None, STDOUT=None)
        run_main("rehearse", *words)

    return expect(Child(main, env=env).wait(600), code)

"""An interpreter that has imported only libraries. Each of its forks runs one command line.

Importing torch takes most of a short script's time. Unlike a fork of the tests' process, these
have neither pytest nor runmgr, and they end as any interpreter does.
"""

import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _server(libraries):
    """It ends with its input, and so with the tests."""
    # `launch` would start Python again for this hash seed.
    env = os.environ | {"PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", __file__, *libraries]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, bufsize=1, start_new_session=True, **pipes)


def run(libraries, folder, words, env):
    """As `subprocess.run` of `python` with these words. All the output is in `stderr`."""
    server = _server(libraries)
    with tempfile.NamedTemporaryFile() as output:
        print(json.dumps([os.path.abspath(folder), words, env, output.name]), file=server.stdin)
        code = int(server.stdout.readline())
        return subprocess.CompletedProcess(words, code, "", Path(output.name).read_text())


def _become(folder, words, env, output):
    os.setsid(), os.chdir(folder), os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1), os.dup2(1, 2)
    signal.alarm(300)
    sys.path.insert(0, folder)
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    start = functools.partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path
    start(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    answers = os.dup(1)
    os.dup2(2, 1)  # A library may print as it is imported.
    for name in sys.argv[1:]:
        importlib.import_module(name)
    sys.stdout.flush()
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.close(answers)
            _become(*json.loads(line))
            break
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

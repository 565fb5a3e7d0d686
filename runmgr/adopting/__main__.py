"""A further rank of an adopted script. It takes the arguments that `python` would take."""

import os
import sys

from runmgr.adopting.script import run_as_main
from runmgr.store import launcher

if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + is_module :]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(sys.argv[0])))
    launch = launcher.announced()
    assert launch
    run_as_main(sys.argv[0], is_module, launch)

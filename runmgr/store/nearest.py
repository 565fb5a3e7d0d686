"""What the user may have meant by a path that does not exist."""

import os
from pathlib import Path

from runmgr.messages import warn


def nearest_folder(path: Path) -> Path | None:
    """The folder that is reached by correcting each misspelt part of `path`, if there is one."""
    import difflib

    found = Path()
    for part in path.parts:
        if not os.path.isdir(found / part):
            try:
                names = [entry.name for entry in os.scandir(found) if entry.is_dir()]
            except OSError:
                return None
            if not (close := difflib.get_close_matches(part, names, 1)):
                return None
            part = close[0]
        found /= part
    return found


def warn_if_missing(path: Path, consequence: str, root: Path | None = None) -> None:
    """With `root`, the folder of runs, a run's name that was given as a path is recognised too."""
    if os.path.exists(path):
        return
    here = Path.cwd()
    path = path.relative_to(here) if path.is_relative_to(here) else path
    candidates = [root / path, path] if root else [path]
    nearest = next(filter(None, map(nearest_folder, candidates)), None)
    hint = f" Did you mean {nearest}?" if nearest else ""
    warn(f"{path} does not exist, so {consequence}.{hint}")

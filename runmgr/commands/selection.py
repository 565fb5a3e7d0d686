"""From the patterns on a command line to the runs that they mean."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from runmgr.config import urls
from runmgr.errors import ConfigError
from runmgr.messages import suggestion, warn
from runmgr.store.nearest import nearest_folder, warn_if_missing
from runmgr.store.paths import PathLike, RunFolder, all_runs, existing_run, find_run, runs_root

if TYPE_CHECKING:
    from runmgr.mirror.address import Address

T = TypeVar("T")
_WILDCARD = re.compile(r"[*?\[]")


class SelectedRuns(NamedTuple):
    """Runs by their names."""

    on_disk: dict[str, RunFolder]
    in_mirror: dict[str, "Address"]


def select(patterns: Sequence[PathLike], root: PathLike | None) -> SelectedRuns:
    """Every run under the root, or those that a pattern matches. It warns of one that matches none.

    A pattern is tried as a name under the root, then as a path. A URL is a mirror.
    """
    named = all_runs(root)
    if root:  # The default root is missing only because nothing has been launched yet.
        warn_if_missing(runs_root(root), "it has no runs")
    if not patterns:
        return SelectedRuns(named, {})
    found = SelectedRuns({}, {})
    for pattern in [os.fspath(each) for each in patterns]:
        if urls.parse(pattern):
            matches = SelectedRuns({}, _in_mirror(pattern))
        elif names := _matching(named, pattern):
            matches = SelectedRuns({name: named[name] for name in names}, {})
        else:
            matches = _at_paths(pattern, named)
        _add(found.on_disk, matches.on_disk)
        _add(found.in_mirror, matches.in_mirror)
        if not any(matches):
            warn(_no_match(pattern, named))
    return SelectedRuns(dict(sorted(found.on_disk.items())), dict(sorted(found.in_mirror.items())))


def distinct_runs(runs: Sequence[PathLike], root: PathLike | None) -> list[RunFolder]:
    """For a command that deletes. All are looked up first, so one wrong name stops it at once."""
    folders = [folder for run in runs for folder in _runs_meant_by(run, root)]
    return list({folder.path.resolve(): folder for folder in folders}.values())


def is_pattern(run: PathLike, root: PathLike | None) -> bool:
    text = os.fspath(run)
    return bool(_WILDCARD.search(text)) and not (urls.parse(text) or existing_run(run, root))


def _runs_meant_by(run: PathLike, root: PathLike | None) -> list[RunFolder]:
    """Unlike in `ls`, a plain name never stands for the runs inside it."""
    if not is_pattern(run, root):
        return [find_run(run, root)]
    if not (matches := select([run], root).on_disk):
        raise ConfigError(f"Nothing was deleted, since {run} matches no run on this disk.")
    return list(matches.values())


def _add(runs: dict[str, T], more: dict[str, T]) -> None:
    """Two roots or mirrors may each have a run of one name. The second goes by its whole path."""
    for name, run in more.items():
        runs[name if str(runs.get(name, run)) == str(run) else str(run)] = run


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """A pattern that matches `g` also matches `g/x`. A name with [ or * in it matches itself."""
    pattern = pattern.rstrip("/")
    exact = [name for name in names if f"{name}/".startswith(f"{pattern}/")]
    return exact or [
        name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
    ]


def _split(pattern: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the rest: `a/b*/c` gives `a/` and `b*/c`."""
    wildcard = _WILDCARD.search(pattern)
    if not wildcard or os.path.isdir(pattern):
        return pattern, ""
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    return pattern[:cut], pattern[cut:]


def _at_paths(pattern: str, named: dict[str, RunFolder]) -> SelectedRuns:
    """The runs at and under each folder that the pattern names. A folder may be a mirror."""
    import glob

    path = os.path.expanduser(pattern)
    tops = [path] if os.path.isdir(path) or "/" not in path else sorted(glob.glob(path))
    names = {folder.path: name for name, folder in named.items()}
    found = SelectedRuns({}, {})
    for top in filter(os.path.isdir, tops):
        folders = [each for each in (RunFolder(top), *all_runs(top).values()) if each.exists()]
        found.on_disk.update({names.get(each.path) or str(each): each for each in folders})
        if not folders:
            _add(found.in_mirror, _in_mirror(top))
    return found


def _in_mirror(pattern: str) -> dict[str, "Address"]:
    # Imported late, so that listing a disk stays quick.
    from runmgr.mirror import address, view

    url = address.parse(pattern).url
    top, rest = _split(url.path)
    if not top:  # The name of a bucket cannot be a pattern.
        top, rest = url.path, ""
    runs = view.all_runs(address.Address(url._replace(path=top.rstrip("/") or "/")))
    return {name: runs[name] for name in _matching(runs, rest)} if rest else runs


def _no_match(pattern: str, named: dict[str, RunFolder]) -> str:
    if url := urls.parse(pattern):
        return f"There is no mirrored run at {url}."
    if os.path.isfile(pattern):
        return (
            f"{pattern} is a file, not a run. If you typed a pattern with *, put it in quotes, "
            "so that the shell does not replace it by the names of files."
        )
    if os.path.isdir(pattern):
        return f"There is no run in the folder {pattern}."
    return f"No run matches {pattern}.{_nearest(pattern, named)}"


def _nearest(pattern: str, named: dict[str, RunFolder]) -> str:
    for wider in (f"{pattern}*", f"*{pattern}*"):
        if _matching(named, wider := re.sub(r"\*+", "*", wider)):
            return f" Did you mean {shlex.quote(wider)}?"
    top, rest = _split(os.path.expanduser(pattern))
    if "/" in top and not os.path.isdir(top) and (folder := nearest_folder(Path(top))):
        return f" Did you mean {folder / rest}?"
    # For `digts*`, it is the starts of the names that are compared.
    starts = {re.split("[_/]", name)[0] + "*" for name in named} if rest else set()
    return suggestion(pattern, [*named, *sorted(starts)])

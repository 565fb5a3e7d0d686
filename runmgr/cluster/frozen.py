"""A copy of the experiment's source inside its run, which no later edit can reach."""

import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runmgr.config.experiment import entry_file
from runmgr.errors import ConfigError
from runmgr.messages import listed, size
from runmgr.store import files, provenance
from runmgr.store.code import Frozen
from runmgr.store.paths import FROZEN_NOTE, RunFolder

MAX_BYTES = 100_000_000


class Source(NamedTuple):
    root: Path
    files: list[Path]


def _is_private(path: Path, root: Path) -> bool:
    """Hidden, or closed to the group while something else on its path is open. Code never is."""
    inner = [root / each for each in (path.relative_to(root), *path.relative_to(root).parents[:-1])]
    are_open = [each.lstat().st_mode & stat.S_IRGRP for each in (*inner, root)]
    is_closed = any(are_open) and not all(are_open[:-1])
    return path.suffix != ".py" and (is_closed or any(each.name[0] == "." for each in inner))


def _listed_by_git(root: Path, *options: str) -> list[Path]:
    names = provenance.git(root, "ls-files", "-z", *options) or ""
    return [root / name for name in names.split("\0") if name]


def _tracked(root: Path) -> Iterator[Path]:
    known = _listed_by_git(root, "--cached")
    others = _listed_by_git(root, "--others", "--exclude-standard")
    for path in dict.fromkeys([*known, *(each for each in others if not _is_private(each, root))]):
        if not path.is_dir() or path.is_symlink():
            yield path
        elif (path / ".git").exists():  # A submodule.
            yield from _tracked(path)


def _walked(root: Path, runs: Path) -> Iterator[Path]:
    for entry in sorted(root.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__" or entry == runs:
            continue
        if not entry.is_dir() or entry.is_symlink():
            yield entry
        elif not (entry / "pyvenv.cfg").exists() and not RunFolder(entry).exists():
            yield from _walked(entry, runs)


def gather(entry: str, runs: Path) -> Source:
    """The files to freeze: all that git does not ignore, or outside git the entry's folder."""
    file, runs = entry_file(entry), runs.resolve()
    home = (file.parent if file else Path()).resolve()
    top = provenance.git(home, "rev-parse", "--show-toplevel")
    root, paths = (Path(top), list(_tracked(Path(top)))) if top else (home, [])
    if not paths or (file and home / file.name not in paths):
        root, paths = home, list(_walked(home, runs))
    holds_root = root.is_relative_to(runs)
    paths = [p for p in paths if p.exists() and (holds_root or not p.is_relative_to(runs))]
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
        names = listed((f"{p.relative_to(root)} ({size(sizes[p])})" for p in largest[:3]), 3)
        raise ConfigError(
            f"The source in {root} is {size(total)}, over the limit of {size(MAX_BYTES)} for a "
            f"frozen copy. The largest: {names}.\n"
            "Add them to .gitignore, or pass --no-freeze to run the code where it is."
        )
    return Source(root, [path for path in paths if path in sizes or path.is_dir()])


def freeze(folder: RunFolder, source: Source) -> None:
    with files.replacing(folder.code) as copy:
        copy.mkdir(stat.S_IRWXU)  # Until its folders have their own permissions.
        for path in source.files:
            target = copy / path.relative_to(source.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():  # A link, most likely to data.
                target.symlink_to(path.resolve())
            else:
                shutil.copy(path, target)
        for inner in {
            each for path in source.files for each in path.relative_to(source.root).parents
        }:
            (copy / inner).chmod((source.root / inner).stat().st_mode | stat.S_IRWXU)
        note = Frozen(str(source.root), *provenance.code_version(source.root))
        files.replace_json(copy / FROZEN_NOTE, note._asdict())
        files.discard(folder.code)

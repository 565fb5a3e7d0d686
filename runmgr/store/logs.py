"""`metrics.jsonl` and the TensorBoard event files: reading them, and cutting them back."""

import io
import itertools
import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from runmgr.messages import failing_to, warn
from runmgr.store import files
from runmgr.store.files import Fence
from runmgr.store.manifest import LogLengths
from runmgr.store.paths import RunFolder, shown

Row = dict[str, Any]

# TensorBoard reads event files in the order of their names, so ours have a counter, not the time.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.([0-9]{10})\.runmgr")
_TAIL = 1 << 16
_BLOCK = 1 << 20
_STEP = operator.itemgetter("step")
_MOST_ROWS_OF_A_STEP = 100


def event_file(folder: RunFolder, number: int) -> Path:
    return folder.tensorboard / f"events.out.tfevents.{number:010}.runmgr"


def event_numbers(folder: RunFolder) -> list[int]:
    names = os.listdir(folder.tensorboard) if folder.tensorboard.is_dir() else []
    return sorted(int(match[1]) for match in map(_EVENT_FILE.fullmatch, names) if match)


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_row = isinstance(row, dict) and type(row.get("step")) is int
    return row if is_row and all(isinstance(value, int | float) for value in row.values()) else None


def _all_rows(block: bytes) -> list[Row] | None:
    """Parse many lines in one call, which is far quicker. None if any is not a row, or has NaN."""
    try:
        rows = orjson.loads(b"[%s]" % block.removesuffix(b"\n").replace(b"\n", b","))
        steps = set(map(type, map(_STEP, rows)))
        values = set(map(type, itertools.chain.from_iterable(map(dict.values, rows))))
    except (ValueError, TypeError, KeyError):
        return None
    is_sound = len(rows) == block.count(b"\n") and steps == {int} and values <= {int, float, bool}
    return rows if is_sound else None


def _blocks_of_rows(folder: RunFolder) -> Iterator[list[Row]]:
    if not folder.metrics.exists():
        return
    unreadable, count = [], 0
    with failing_to(f"read the metrics of {folder}"), open(folder.metrics, "rb") as file:
        while block := file.read(_TAIL) + file.readline():
            if (rows := _all_rows(block)) is None:
                rows = []
                for number, line in enumerate(io.BytesIO(block), count + 1):
                    if row := _row(line):
                        rows.append(row)
                    elif line.endswith(b"\n") and line.strip():
                        unreadable.append(number)
            yield rows
            count += block.count(b"\n")
            # A line without its end is still being written, or was cut off by a kill.
            if not block.endswith(b"\n"):
                break
    if unreadable:
        more = f", and so were {len(unreadable) - 1} more lines" if unreadable[1:] else ""
        warn(
            f"{shown(folder.metrics)}:{unreadable[0]} is not a row of metrics. "
            f"It was skipped{more}."
        )


def read_rows(folder: RunFolder) -> Iterator[Row]:
    return itertools.chain.from_iterable(_blocks_of_rows(folder))


def read_curves(folder: RunFolder, later: Iterable[Row]) -> dict[str, tuple[list[int], list[Any]]]:
    """Each metric's steps and values. A `later` score replaces what was logged at its step."""
    curves: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for rows in _blocks_of_rows(folder):
        for names, alike in itertools.groupby(rows, tuple):
            steps = list(map(_STEP, group := list(alike)))
            for name in names:
                if name != "step":
                    curves[name][0].extend(steps)
                    curves[name][1].extend(map(operator.itemgetter(name), group))
    scores: dict[str, dict[int, Any]] = defaultdict(dict)
    for row in later:
        for name in (name for name in row if name != "step"):
            scores[name][row["step"]] = row[name]
    for name, scored in scores.items():
        logged = (point for point in zip(*curves[name], strict=True) if point[0] not in scored)
        points = sorted([*logged, *scored.items()], key=operator.itemgetter(0))
        curves[name] = [x for x, _ in points], [y for _, y in points]
    return dict(curves)


def _blocks_backwards(path: Path, end: int | None) -> Iterator[bytes]:
    """The bytes before `end`, in blocks of whole lines. The last block comes first."""
    with suppress(FileNotFoundError), files.opened(path, os.O_RDONLY) as descriptor:
        length = os.fstat(descriptor).st_size
        end, size, rest = length if end is None else min(end, length), files.BLOCK, b""
        while end > 0:
            start = max(0, end - size)
            block = os.pread(descriptor, end - start, start) + rest
            if start:
                rest, _, block = block.partition(b"\n")
            yield block
            end, size = start, min(4 * size, _BLOCK)


def _last_in(block: bytes, name: str) -> Row:
    key, at = json.dumps(name).encode(), len(block)
    while (at := block.rfind(key, 0, at)) >= 0:
        line = block[block.rfind(b"\n", 0, at) + 1 :].partition(b"\n")[0]
        if (row := _row(line)) and name in row:
            return {name: row[name]}
    return {}


def last_values(folder: RunFolder, names: Iterable[str], end: int | None = None) -> Row:
    """The last step and its metrics, and the last value of each of `names`, however far back.

    Only the first `end` bytes of the file count.
    """
    found: Row = {}
    missing, count, is_in_last_step = list(names), 0, True
    for block in _blocks_backwards(folder.metrics, end):
        for row in filter(None, map(_row, block.splitlines()[::-1] if is_in_last_step else ())):
            found, count = row | found, count + 1
            if count >= (_MOST_ROWS_OF_A_STEP if row["step"] == found["step"] else 3):
                is_in_last_step = False
                break
        for name in missing:
            found |= {} if name in found else _last_in(block, name)
        if not (missing := [name for name in missing if name not in found]) and not is_in_last_step:
            break
    return found


def last_rows(folder: RunFolder) -> list[Row]:
    """A few rows from the end, however long the file is."""
    try:
        with open(folder.metrics, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
            lines = file.read().splitlines()
    except FileNotFoundError:
        return []
    return [row for row in map(_row, lines[-3:]) if row]


def rows_after(folder: RunFolder, lengths: LogLengths, most: int) -> list[Row]:
    """The first of the rows that were logged after a checkpoint."""
    if not folder.metrics.exists():
        return []
    with failing_to(f"read the metrics of {folder}"), open(folder.metrics, "rb") as file:
        file.seek(lengths.metrics)
        return [row for row in map(_row, itertools.islice(file, most)) if row]


def _whole_lines(path: Path, limit: int) -> int:
    """How many of the first `limit` bytes are complete lines."""
    with open(path, "rb") as file:
        end = min(limit, os.fstat(file.fileno()).st_size)
        while end:
            start = file.seek(max(0, end - _TAIL))
            if (found := file.read(end - start).rfind(b"\n")) >= 0:
                return start + found + 1
            end = start
    return 0


def renew(folder: RunFolder, fence: Fence) -> None:
    """Replace the log files by copies, so that a frozen attempt that wakes cannot write to them."""
    newest = [event_file(folder, number) for number in event_numbers(folder)[-1:]]
    for path in (folder.metrics, folder.progress, *newest):
        if path.exists():
            with files.replacing(path, fence) as copy:
                files.write_file(copy, files.read_pieces(path))


def _truncate(path: Path, length: int, fence: Fence) -> None:
    if path.stat().st_size > length:
        with files.opened(path, os.O_WRONLY) as descriptor:
            fence()
            os.ftruncate(descriptor, length)
            os.fsync(descriptor)


def cut_back(folder: RunFolder, lengths: LogLengths | None, fence: Fence) -> None:
    """Drop what was logged after a checkpoint; with None, only a half-written last line."""
    if folder.metrics.exists():
        limit = lengths.metrics if lengths else folder.metrics.stat().st_size
        _truncate(folder.metrics, _whole_lines(folder.metrics, limit), fence)
    if lengths:
        numbers, last = event_numbers(folder), lengths.event_file
        files.remove([event_file(folder, number) for number in numbers if number > last], fence)
        if last in numbers:
            _truncate(event_file(folder, last), lengths.events, fence)


def copy_logs(source: RunFolder, target: RunFolder, lengths: LogLengths) -> None:
    """Copy what had been logged by the time of a checkpoint."""
    if source.metrics.exists():
        limit = _whole_lines(source.metrics, lengths.metrics)
        files.write_file(target.metrics, files.read_pieces(source.metrics, limit))
    files.make_folder(target.tensorboard)
    for number in event_numbers(source):
        if number <= lengths.event_file:
            part = lengths.events if number == lengths.event_file else None
            pieces = files.read_pieces(event_file(source, number), part)
            files.write_file(event_file(target, number), pieces)
    files.sync(target.tensorboard)

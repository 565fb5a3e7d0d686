"""Appending to `metrics.jsonl` and to one new TensorBoard event file."""

import io
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from runmgr.config import yaml_io
from runmgr.config.hparams import Values, flatten, without_settings
from runmgr.messages import printable
from runmgr.store import files, logs
from runmgr.store.manifest import LogLengths
from runmgr.store.paths import RunFolder


class LogWriter:
    def __init__(
        self, folder: RunFolder, first_step: int, hparams: Values, fence: files.Fence
    ) -> None:
        files.make_folder(folder.tensorboard)
        self._number = max(logs.event_numbers(folder), default=0) + 1
        self._paths = folder.metrics, logs.event_file(folder, self._number)
        self._buffers = self._rows, self._events = io.BytesIO(), io.BytesIO()
        self._records = RecordWriter(self._events)
        self._written = []
        self._fence = fence
        fence()
        for path in self._paths:
            with files.opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
                self._written.append(os.fstat(descriptor).st_size)
            files.sync(path.parent)

        now = time.time()
        self.add_event(Event(wall_time=now, file_version="brain.Event:2"))
        # What SummaryWriter's purge_step writes: a server that is already running drops what
        # it has read from this step on, but only if every launch says so, the first too.
        start = SessionLog(status=SessionLog.START)
        self.add_event(Event(wall_time=now, step=first_step, session_log=start))
        values = flatten(without_settings(hparams))
        flat = {printable(key): _for_table(value) for key, value in values.items()}
        if flat:
            summary = hparams_pb(flat, printable(folder.path.name))
            self.add_event(Event(wall_time=now, summary=summary))

    def add_row(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._rows.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self.add_event(_scalars(step, values, wall_time))

    def add_event(self, event: Event) -> None:
        self._records.write(event.SerializeToString())

    def lengths(self) -> LogLengths:
        rows, events = self._written
        return LogLengths(rows + self._rows.tell(), self._number, events + self._events.tell())

    def flush(self) -> None:
        for index, (path, buffer) in enumerate(zip(self._paths, self._buffers, strict=True)):
            if buffer.tell():
                with files.opened(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as descriptor:
                    self._fence()
                    files.write_all(descriptor, buffer.getvalue())
                    self._written[index] = os.fstat(descriptor).st_size
                buffer.seek(0)
                buffer.truncate()

    def sync(self) -> None:
        for path in self._paths:
            if path.exists():
                files.sync(path)


def _for_table(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**53):
        return value
    return value if isinstance(value, str) and value.isprintable() else yaml_io.dump_inline(value)


def write_later_scores(folder: RunFolder, step: int, values: Mapping[str, float]) -> None:
    """In a folder of their own, since TensorBoard follows only the newest file of each."""
    records, now = RecordWriter(data := io.BytesIO()), time.time()
    for event in (Event(wall_time=now, file_version="brain.Event:2"), _scalars(step, values, now)):
        records.write(event.SerializeToString())
    files.make_folder(place := folder.tensorboard / "later")
    name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
    with files.replacing(place / name) as scratch:
        files.write_file(scratch, [data.getvalue()])


def _scalars(step: int, values: Mapping[str, float], wall_time: float) -> Event:
    event = Event(wall_time=wall_time, step=step)
    for name, value in values.items():
        event.summary.value.add(tag=name, simple_value=value)
    return event

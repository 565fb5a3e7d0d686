"""The table of a CSVLogger, which each attempt would otherwise begin anew."""

import csv
import itertools
import os
from contextlib import suppress
from typing import Any

from lightning.fabric.loggers import CSVLogger

from runmgr.attempt.steering import Steering


def _rows(path: str, most: int | None = None) -> list[dict[str, str]]:
    with suppress(FileNotFoundError), open(path, newline="", encoding="utf-8") as file:
        return list(itertools.islice(csv.DictReader(file), most))
    return []


def _place(logger: Any) -> tuple[str, int]:
    """Its file, and how many rows it has logged."""
    (writer := logger.experiment).save()
    return os.path.abspath(writer.metrics_file_path), len(_rows(writer.metrics_file_path))


def carry_on(trainer: Any, steering: Steering) -> None:
    """Call this before Lightning sets its loggers up, as that deletes a table that is there."""
    loggers = [each for each in trainer.loggers if isinstance(each, CSVLogger)]
    if not loggers or not trainer.is_global_zero:
        return
    stored = steering.record("tables", lambda: list(map(_place, loggers)))
    for logger, place in zip(loggers, stored or (), strict=False):
        rows = _rows(*place)
        logger.experiment.metrics[:0] = rows
        logger.save()

"""A run's folder at one moment, as the mirror is to have it."""

import copy
import os
from contextlib import suppress
from typing import NamedTuple

from runmgr.mirror.layout import LOGS, TEXTS
from runmgr.store import retention
from runmgr.store.catalog import Entry
from runmgr.store.claim import Claim
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord
from runmgr.store.retention import Rules


class Offer(NamedTuple):
    """Checkpoints, texts and logs that fit together. Logs only grow, so it notes their lengths."""

    entries: list[Entry]
    record: RunRecord
    texts: dict[str, str]
    logs: dict[str, int]
    rules: Rules

    def essential(self) -> list[Entry]:
        """The newest checkpoint, and those that a resume from it may ask for, such as the best."""
        least = self.rules._replace(
            settings=self.rules.settings._replace(keep_last=1, keep_every=None)
        )
        others = {entry.path for entry in retention.expired(self.entries, least)}
        return [entry for entry in self.entries if entry.path not in others]


def log_sizes(folder: RunFolder) -> dict[str, int]:
    names = [folder.metrics.name]
    for parent in (folder.tensorboard, folder.logs):
        with suppress(FileNotFoundError):
            names += [f"{parent.name}/{name}" for name in sorted(os.listdir(parent))]
    sizes = {}
    for name in filter(LOGS.fullmatch, names):
        with suppress(FileNotFoundError):
            sizes[name] = os.stat(folder.path / name).st_size
    return sizes


def offer_of(claim: Claim, rules: Rules) -> Offer:
    texts = {}
    for name in TEXTS:
        with suppress(FileNotFoundError):
            texts[name] = (claim.folder.path / name).read_bytes().decode(errors="surrogateescape")
    return Offer(
        list(claim.entries), copy.copy(claim.record), texts, log_sizes(claim.folder), rules
    )

"""IBM/pytorch-seq2seq and EditNTS: a folder per checkpoint, named by the local time."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from runmgr.interchange import unpickle
from runmgr.interchange.importers.foreign import Foreign, count, require
from runmgr.interchange.weights import read_weights
from runmgr.tracked.kinds import table

TRAINER = "trainer_states.pt"
FILES = ("model.pt", TRAINER, "input_vocab.pt", "output_vocab.pt")


def recognises(folder: Path) -> bool:
    return (folder / TRAINER).is_file()


def saved_at(folder: Path) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(folder.name, "%Y_%m_%d_%H_%M_%S").astimezone()
    return None


def read(folder: Path) -> Foreign:
    fields = unpickle.fields_of(unpickle.load(folder / TRAINER))
    require(fields, folder / TRAINER, "seq2seq", "epoch", "step")
    foreign = Foreign(
        "seq2seq",
        read_weights(folder / "model.pt"),
        step=count(fields["step"]),
        epochs_done=count(fields["epoch"]) or 0,
    )
    foreign.add_optimizer("optimizer", fields.get("opt") or fields.get("optimizer"))
    foreign.add_rest(fields, "epoch", "step", "opt", "optimizer")
    for name in ("input_vocab", "output_vocab"):
        if (path := folder / f"{name}.pt").is_file():
            foreign.add(name, table.CONTAINER, unpickle.fields_of(unpickle.load(path)))
    return foreign

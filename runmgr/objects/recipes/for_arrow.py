"""Arrow's tables, and those of `datasets`. One that lies in a file is stored as its path."""

import operator
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects.recipes.recipe import Recipe

# `datasets` notes the methods that it has called on a file's table, and calls them again.
_REPEATABLE = frozenset(
    "slice filter flatten combine_chunks cast replace_schema_metadata "  # noqa: SIM905
    "add_column append_column remove_column set_column rename_columns drop select".split()
)


def _arrow() -> Any:
    return import_module("pyarrow")


def _written(table: Any) -> Sequence[Any]:
    with _arrow().ipc.new_stream(sink := _arrow().BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    return [np.frombuffer(sink.getvalue(), np.uint8)]


def _read(data: Any) -> Any:
    (table := _arrow().ipc.open_stream(data.tobytes()).read_all()).validate(full=True)
    return table


def _of_schema(schema: Any) -> Sequence[Any]:
    return _written(_arrow().Table.from_batches([], schema))


def _datasets() -> Any:
    return import_module("datasets.table")


def _mapped(path: str, replays: list[Any]) -> Any:
    if any(name not in _REPEATABLE for name, *_ in replays):
        raise Misfit(f"it is the table in {path}, changed in a way that runmgr does not repeat")
    try:
        return _datasets().MemoryMappedTable.from_file(path, replays)
    except OSError as error:
        raise Misfit(f"it is the table in {path}, which cannot be read ({error})") from None


def _joined(state: dict[str, Any]) -> Any:
    (table := object.__new__(_datasets().ConcatenationTable)).__setstate__(state)
    return table


RECIPES = {
    "pyarrow.Table": Recipe(_written, _read),
    "pyarrow.Schema": Recipe(_of_schema, lambda data: _read(data).schema),
    "pyarrow.DataType": Recipe(
        lambda kind: _of_schema(_arrow().schema([("", kind)])),
        lambda data: _read(data).schema.types[0],
        is_inherited=True,
    ),
    "datasets.InMemoryTable": Recipe(
        lambda each: [each.table], lambda table: _datasets().InMemoryTable(table)
    ),
    "datasets.MemoryMappedTable": Recipe(operator.attrgetter("path", "replays"), _mapped),
    "datasets.ConcatenationTable": Recipe(lambda each: [each.__getstate__()], _joined),
}

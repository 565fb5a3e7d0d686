"""Arrow's tables, and those of `datasets`. One that lies in a file is stored as its path."""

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


def _mapped_pieces(table: Any) -> Sequence[Any]:
    """Without its cache, `datasets` writes files that it deletes as the process ends."""
    is_temporary = import_module("datasets.config").TEMP_CACHE_DIR_PREFIX in table.path
    return (table.table, None) if is_temporary else (table.path, table.replays)


def _mapped(source: Any, replays: list[Any] | None) -> Any:
    if replays is None:
        return _datasets().InMemoryTable(source)
    if any(name not in _REPEATABLE for name, *_ in replays):
        raise Misfit(f"it is the table in {source}, changed in a way that runmgr does not repeat")
    return _datasets().MemoryMappedTable.from_file(source, replays)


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
    "datasets.MemoryMappedTable": Recipe(_mapped_pieces, _mapped),
    "datasets.ConcatenationTable": Recipe(lambda each: [each.__getstate__()], _joined),
}

"""How a job's ranks are laid out: one for each GPU, and equally many on each node."""

import re
from collections.abc import Callable

from runmgr.errors import ConfigError

Options = dict[str, str | None]  # None for a flag.


def count(request: str | None, resource: str = "") -> int:
    """The GPUs in a list such as `a100:2,v100:2`. With `resource`, in one like `gpu:a100:2,nic`."""
    total = 0
    for item in request.split(",") if request else []:
        parts = re.sub("^gres[:/]", "", item).split(":")
        if not resource or parts[0] == resource:
            total += int(parts[-1]) if parts[-1].isdecimal() else 1
    return total


def _shared_out(options: Options, largest_node: Callable[[Options], int]) -> Options:
    """`gpus` as so many on each of so many nodes. By itself, Slurm may put 8 tasks as 7 and 1."""
    request = options["gpus"] or ""
    items = [item.rpartition(":") for item in request.split(",")]
    if not all(number.isdecimal() for *_, number in items):
        raise ConfigError(f"The option gpus takes a number, or TYPE:NUMBER; found {request}.")
    total, bounds = count(request), re.findall(r"\d+", options.get("nodes") or "")
    low, high = (int(bounds[0]), int(bounds[-1])) if bounds else (1, total)
    most = (low < high and largest_node(options)) or total
    for nodes in range(max(low, 1), high + 1):
        if total <= nodes * most and not any(int(number) % nodes for *_, number in items):
            each = ",".join(f"{kind}{sign}{int(number) // nodes}" for kind, sign, number in items)
            return {"nodes": str(nodes), "gpus-per-node": each}
    raise ConfigError(
        f"gpus={request} cannot be shared out equally among the nodes. Ask for nodes and "
        "gpus-per-node instead."
    )


def ranks(options: Options, largest_node: Callable[[Options], int]) -> Options:
    """Options for one task per GPU, or per `gpus-per-task`, unless the user gave a number.

    `largest_node` gives the most GPUs that one node has, or 0 if that is not known.
    """
    if any(f"ntasks{each}" in options for each in ("", "-per-node", "-per-gpu", "-per-socket")):
        return {}
    total, per_task = count(options.get("gpus")), count(options.get("gpus-per-task"))
    if total and per_task:  # Slurm then puts each task where its GPUs are.
        return {"ntasks": str(max(total // per_task, 1))}
    per_node = count(options.get("gpus-per-node")) or count(options.get("gres"), "gpu")
    per_node = per_node or count(options.get("gpus-per-socket")) * count(
        options.get("sockets-per-node")
    )
    found: Options = {}
    if total and per_node:
        found = {"nodes": options.get("nodes") or str(-(-total // per_node))}
    elif total:
        per_node = count((found := _shared_out(options, largest_node))["gpus-per-node"])
    if per_node:
        found["ntasks-per-node"] = str(max(per_node // (per_task or 1), 1))
    return found

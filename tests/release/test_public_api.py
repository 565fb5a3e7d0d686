"""`public_api.txt` is a promise: its lines stay, and whatever is added gets one."""

import importlib
import inspect
from pathlib import Path

import typer.main

import runmgr
from runmgr.cli.main import app

COMMANDS = {
    "annotate": ["pin", "unpin", "note"],
    "launch": ["launch", "resume"],
    "reports": ["ls", "history", "show"],
    "upkeep": ["verify", "prune", "board"],
    "weights": ["average", "export"],
    "moving": ["rm", "mv"],
    "importing": ["import_run"],
} | {
    name: [name]
    for name in [
        "diff",
        "evaluate",
        "fork",
        "init",
        "logs",
        "plot",
        "pull",
        "rehearse",
        "requeue",
        "stop",
        "submit",
    ]
}


def parameters(name, function):
    """One line each, so that a new option adds a line and changes none."""
    yield name
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else index
        if each.name != "self" and not each.name.startswith("_"):
            slash = " /" * (each.kind is each.POSITIONAL_ONLY)
            yield f"{name} [{place}] {each.replace(annotation=each.empty)}{slash}"


def surface():
    for name in runmgr.__all__:
        kind = getattr(runmgr, name)
        if isinstance(kind, type) and issubclass(kind, BaseException):
            yield f"{name}({kind.__base__.__name__})"
            continue
        yield from parameters(name, kind)
        for key, member in vars(kind).items():
            if not key.startswith("_"):
                label = f"{name}.{key}"
                yield from parameters(label, member) if callable(member) else [label]
    for module, names in COMMANDS.items():
        for name in names:
            function = getattr(importlib.import_module(f"runmgr.commands.{module}"), name)
            yield from parameters(f"commands.{module}.{name}", function)
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            yield from (f"runmgr {name} {option}" for option in each.opts + each.secondary_opts)


def test_the_public_surface_is_what_was_promised():
    assert set(surface()) == set(
        Path(__file__).with_name("public_api.txt").read_text().splitlines()
    )

"""The user's variables at one moment: their digest, and what the code will still do with each."""

import functools
import inspect
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runmgr.resume.checks import frames
from runmgr.resume.checks.flow import flow_at
from runmgr.resume.checks.looks import Sort, is_users_class
from runmgr.resume.checks.source import source_of, spot_of, texts_in
from runmgr.resume.checks.walk import DATA, DATA_PLACE, DEEPEST, SECONDS, Leaf, Root, Walk
from runmgr.state.objects import has_state


class Survey:
    """One look at the variables of the training code. It holds on to them, so drop it soon."""

    def __init__(
        self,
        running: list[types.FrameType],
        tracked: Mapping[str, Any],
        skipped: Iterable[Any] = (),
        seconds: float = SECONDS,
        extra: Iterable[Any] = (),
        deepest: int = DEEPEST,
        held: Mapping[str, Any] | None = None,
    ) -> None:
        self.frames = running
        self._roots: dict[str, Root] = {}
        self._in_frame: list[dict[str, Root]] = []
        self._others = [f.f_code for f in frames.stack() if f not in running]
        # The user's own name wins over that of a container's part, which may come and go.
        names = {id(tracked[name]): name for name in sorted(tracked, key=lambda n: "." not in n)}
        walk = Walk(names, set(map(id, skipped)), self._shared)
        for depth, frame in enumerate(running):
            self._in_frame.append(self._variables(frame, running[depth + 1 :]))
        for root in self._roots.values():
            walk.add(root)
        for index, value in enumerate(extra):
            walk.add(Root(f"extra {index}", "", "", value))
        for name, value in tracked.items():
            # Where a class of the user's says what its state is, it may have left something out.
            is_users = has_state(value) and is_users_class(type(value))
            if is_users or isinstance(value, nn.Module | Optimizer):
                walk.add(Root(f"tracked {name}", name, "tracked", value, True), is_tracked=True)
        for name, value in (held or {}).items():
            walk.add(
                Root(f"held {name}", name, DATA_PLACE if name == DATA else "tracked", value, True)
            )
        self.leaves: dict[str, Leaf] = walk.run(seconds, deepest)

    def _root(self, key: str, name: str, place: str, value: Any) -> Root:
        return self._roots.setdefault(key, Root(key, name, place, value))

    def _global(self, code: types.CodeType, values: Mapping[str, Any], name: str) -> Root:
        # Not by its file, whose name a notebook makes up anew.
        key = f"{values.get('__name__')} {name}"
        return self._root(key, name, frames.file_name(code), values[name])

    def _variables(self, frame: types.FrameType, outer: list[types.FrameType]) -> dict[str, Root]:
        code, found = frame.f_code, {}
        for name in frames.globals_read_by(code):
            if name in frame.f_globals:
                found[name] = self._global(code, frame.f_globals, name)
        if code.co_flags & inspect.CO_OPTIMIZED:
            place = f"{frames.file_name(code)}, {code.co_name}"
            label = code.co_qualname + "'" * sum(each.f_code is code for each in outer)
            for name, value in frames.locals_of(frame).items():
                if name.isidentifier():
                    found[name] = self._root(f"{label}() {name}", name, place, value)
        return found

    def _shared(self, function: types.FunctionType, name: str, is_cell: bool) -> Root | bool:
        code = function.__code__

        def defines(outer: types.CodeType) -> bool:
            return name in outer.co_cellvars and code.co_qualname.startswith(outer.co_qualname)

        if is_cell:
            owners = (
                v for f, v in zip(self.frames, self._in_frame, strict=True) if defines(f.f_code)
            )
            if (owner := next(owners, None)) is None:
                # Skip the cell if it is a variable of the code that launched the training.
                return not any(map(defines, self._others))
            root = owner.get(name)
        else:
            values = function.__globals__
            root = self._global(code, values, name) if name in values else None
        # For a running function, the liveness analysis tells whether it still uses the variable.
        if root and not any(frame.f_code is code for frame in self.frames):
            root.is_used_elsewhere = True
        return root or False

    def variables(self) -> list[Root]:
        return list(self._roots.values())

    def holders(self, root: Root) -> list[types.FrameType]:
        pairs = zip(self.frames, self._in_frame, strict=True)
        return [frame for frame, roots in pairs if roots.get(root.name) is root]

    def needed(
        self, roots: Set[Root], loop_goes_on: bool = True, counts_printing: bool = False
    ) -> set[Root]:
        """Those of the variables that training or its metrics may still depend on."""
        found = {root for root in roots if root.is_used_elsewhere}
        for frame, variables in zip(self.frames, self._in_frame, strict=True):
            if not (own := {name for name, root in variables.items() if root in roots}):
                continue
            if spot := spot_of(frame):
                plain = frozenset(name for name in own if variables[name] in self.plain)
                flow = flow_at(spot, plain, counts_printing)
                own &= flow.needed(loop_goes_on)
            found |= {variables[name] for name in own}
        return found

    @functools.cached_property
    def plain(self) -> set[Root]:
        """Variables that lead to nothing but data, such as a meter."""
        return {leaf.root for leaf in self.leaves.values()} - {
            leaf.root for leaf in self.leaves.values() if _can_act(leaf)
        }

    def files(self) -> list[Any]:
        sources = (source_of(frame.f_code) for frame in self.frames)
        return list({id(found[0]): found[0] for found in sources if found}.values())

    def shown(self, leaf: Leaf) -> str:
        """The leaf's path as code.

        Keys that are not in the source are hidden: they may be secret.
        """

        def part(step: Any) -> str:
            if isinstance(step, str):
                return "" if step == ".class" else step
            is_data = isinstance(step[0], str) and not any(step[0] in texts_in(f) for f in files)
            return "[...]" if is_data else f"[{step[0]!r}]"

        files = self.files()
        return leaf.root.name + "".join(map(part, leaf.path))


def _can_act(leaf: Leaf) -> bool:
    value = leaf.value
    if leaf.sort is Sort.VALUES:
        return not hasattr(type(value), "dtype") or issubclass(type(value), nn.Parameter)
    return leaf.sort is Sort.TRACKED or hasattr(type(value), "__next__")

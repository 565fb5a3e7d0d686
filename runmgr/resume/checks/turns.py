"""The check on a loop of the user's own, which calls `run.save` and neither of our loops."""

import ast

from runmgr.resume.checks.looks import Sort
from runmgr.resume.checks.source import assigned_in, names_in, spot_of
from runmgr.resume.checks.survey import Survey


def turn(survey: Survey) -> tuple[list[str], list[int]]:
    """The counters of the loops around this `run.save`, and their digests.

    Both lists are empty if a loop's header uses a tracked object, as the loop can then resume.
    """
    sorts = {leaf.root: leaf for leaf in survey.leaves.values() if not leaf.path}
    counters = []
    for frame in survey.frames:
        spot = spot_of(frame)
        statements = spot.statements if spot else ()
        # A loop around the `with` repeats whole attempts, and does not count.
        withs = [i for i, each in enumerate(statements) if isinstance(each, ast.With)]
        inside = statements[withs[0] :] if withs and frame is survey.frames[-1] else statements
        own = {root.name: leaf for root, leaf in sorts.items() if frame in survey.holders(root)}
        for loop in (each for each in inside if isinstance(each, ast.For | ast.While)):
            header = names_in(loop.iter if isinstance(loop, ast.For) else loop.test) & own.keys()
            if any(own[name].sort is Sort.TRACKED for name in header):
                return [], []
            names = (
                names_in(loop.target) if isinstance(loop, ast.For) else header & assigned_in(loop)
            )
            counters += [own[name] for name in sorted(names & own.keys())]
    counters = [leaf for leaf in counters if leaf.sort is Sort.NUMBER]
    return [leaf.root.name for leaf in counters], [leaf.digest for leaf in counters]

"""What the user is told about unnamed state, each thing once."""

from collections.abc import Callable, Iterable, Mapping

from runmgr.messages import listed, size
from runmgr.objects.baseline import label
from runmgr.objects.changes import Untracked
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import CREDENTIAL, Graph
from runmgr.tracked.kinds.base import OPTIMIZER
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.tracker import Tracker

HEADERS = "unnamed/headers/"  # Of what lies below this path, the code makes what we cannot.
_WORTH_A_WORD = 10_000_000  # Bytes.


class Telling:
    def __init__(
        self,
        tracker: Tracker,
        untracked: Untracked,
        warn: Callable[[str], None],
        say: Callable[[str], None],
    ) -> None:
        self._tracker, self._untracked = tracker, untracked
        self._warn, self._say = warn, say
        self._told: set[str] = set()

    def of_failure(self, failure: str) -> None:
        if self._is_news("failure"):
            self._warn(
                f"{failure}. Checkpoints hold only what has a name, and a resume will stop. Pass "
                "all that training changes to run.restore, and set runmgr.untracked: all"
            )

    def _is_news(self, what: str) -> bool:
        is_news = what not in self._told
        self._told.add(what)
        return is_news

    def of_unstored(self, graph: Graph) -> None:
        found = {shown(k): v for k, v in graph.unstored.items() if not k.startswith(HEADERS)}
        found = {where: each for where, each in found.items() if not self._untracked(where)}
        self.of_withheld(where for where, each in found.items() if each.description == CREDENTIAL)
        found = {where: each for where, each in found.items() if each.description != CREDENTIAL}
        kinds = {where: each.description.rpartition(":")[2] for where, each in found.items()}
        self.of_unreadable({w: kinds[w] for w, each in found.items() if each.content == -1})
        for where in (
            w for w, each in found.items() if each.content != -1 and self._is_news(kinds[w])
        ):
            self._warn(
                f"Training has made or changed {where} (a {kinds[where]}), which no checkpoint can "
                "hold. A resume will stop, unless the code that it runs again makes the same. Keep "
                "the values in tensors, arrays, lists or dicts, or give the object that holds it "
                "state_dict() and load_state_dict() and pass that to run.restore.\n"
                + _or_else(where)
            )

    def of_obstacle(self, path: str, description: str) -> None:
        where, kind = shown(path).partition(".(")[0], description.rpartition(":")[2]
        steps = path.split("/")  # A variable, or an object of the baseline and its attribute.
        has_attribute = steps[1] == "changes" and "".join(steps[3:4]).isidentifier()
        holder = shown("/".join(steps[: 3 + has_attribute]))
        if not self._untracked(where) and self._is_news(holder):
            self._warn(
                f"A resume will stop, since it cannot make {where} ({kind}), which training has "
                "made. Make it before the loop, or keep its values in tensors, arrays, lists or "
                f"dicts.\n{_or_else(holder)}"
            )

    def of_withheld(self, labels: Iterable[str]) -> None:
        if (found := [e for e in labels if not self._untracked(e)]) and self._is_news(CREDENTIAL):
            self._say(
                f"checkpoints leave out what has the name of a credential: {listed(found)}. A "
                "resume is therefore `unchecked`. If it is data, give it another name; if not, "
                f"set  runmgr.untracked: [{found[0].rpartition('.')[2]}]"
            )

    def of_unreadable(self, kinds: Mapping[str, str]) -> None:
        if new := [where for where, kind in kinds.items() if self._is_news(kind)]:
            self._warn(
                f"runmgr cannot look into {listed(f'{each} (a {kinds[each]})' for each in new)}. "
                "A resume leaves that as the code makes it, and has the verdict `unchecked`. If "
                "training changes it, give the object that holds it state_dict() and "
                f"load_state_dict(), and pass that to run.restore.\n{_or_else(new[0])}"
            )

    def if_large(self, encoder: Encoder, known: set[str], lookup: Lookup) -> None:
        sizes: dict[str, int] = {}
        pieces = [
            (path, each.nbytes) for path, each in encoder.tensors.items() if path not in known
        ]
        packs = (each for each in encoder.shared.packs if each.path.startswith("unnamed/"))
        pieces += [(each.path, sum(block.nbytes for block in each.pack.blocks)) for each in packs]
        for path, count in pieces:
            where = shown("/".join(path.split("/")[:3]))
            sizes[where] = sizes.get(where, 0) + count
        if sum(sizes.values()) < _WORTH_A_WORD:
            return
        learners = [e.value for e in self._tracker.objects.values() if e.kind == OPTIMIZER]
        states = [
            v for e in learners for s in e.state.values() if type(s) is dict for v in s.values()
        ]
        rest = [*lookup.parameters.values(), *states, *(encoder.tensors[path] for path in known)]
        named = sum(getattr(each, "nbytes", 0) for each in rest)
        if sum(sizes.values()) > named and self._is_news(""):
            where = max(sizes, key=sizes.__getitem__)
            self._say(
                f"training has changed {where}, which adds {size(sizes[where])} to each "
                "checkpoint. If it is only a cache, leave it out with  "
                f"runmgr.untracked: [{_pattern(where)}]"
            )


def shown(path: str) -> str:
    """A path in the stored state, as the user would write it."""
    steps = path.replace("/__class__/pieces/2/", "/").split("/")
    steps = steps[2:] or steps[1:] if steps[0] == "unnamed" else steps
    return ".".join(
        [label(steps[:1]), *(s for s in steps[1:] if s not in ("attributes", "pieces"))]
    )


def _pattern(where: str) -> str:
    return where.partition("[")[0]


def _or_else(where: str) -> str:
    return f"If training does not depend on it:  runmgr.untracked: [{_pattern(where)}]"

"""`pull`: copying a mirrored run onto this disk."""

from runmgr.errors import ConfigError, RunError
from runmgr.mirror import address, upkeep
from runmgr.mirror.view import Remote, head_of_run
from runmgr.run import Run
from runmgr.store.claim import claimed
from runmgr.store.paths import PathLike, named_run


def pull(url: PathLike, *, name: str | None = None, root: PathLike | None = None) -> Run:
    """Copy a mirrored run onto this disk, or bring its copy up to date. The mirror is only read."""
    remote = Remote(address.parse(url))
    with remote.reading():
        head = remote.patiently(lambda: head_of_run(remote))
    try:
        folder = named_run(head.name if name is None else name, root)
    except ConfigError as error:
        if name is not None:
            raise
        raise RunError(
            f"The run at {remote} needs another name here. Give one with --name. {error}"
        ) from None
    remote.address.require_apart(folder)
    with claimed(folder) as claim:
        upkeep.pull(claim, remote)
    return Run(folder.path)

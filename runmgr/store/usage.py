"""How much of the disk a run takes."""

import os

from runmgr.store.paths import RunFolder


def size_of(folder: RunFolder) -> int:
    """The bytes of a run's files. A file that has several hard links counts once.

    Left out are runs inside this one's folder, hidden files such as the lease, and the frozen code,
    which is small but has so many files that counting them would slow `ls` down.
    """
    sizes: dict[tuple[int, int], int] = {}
    top, record = str(folder.path), folder.record.name
    pending = [top]
    while pending:
        path = pending.pop()
        # A live writer may prune what is being counted, and a folder may be closed to this user.
        try:
            entries = list(os.scandir(path))
        except OSError:
            continue
        if path is top:
            entries = [entry for entry in entries if entry.name[0] != "." and entry.name != "code"]
        elif any(entry.name == record for entry in entries):
            continue
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=path is top and entry.name == "checkpoints"):
                    pending.append(entry.path)
                else:
                    found = entry.stat(follow_symlinks=False)
                    sizes[found.st_dev, found.st_ino] = found.st_size
            except OSError:
                continue
    return sum(sizes.values())

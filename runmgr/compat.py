"""How the versions of our libraries differ. No other file asks for a library's version."""


def filelock_trusts_clocks() -> bool:
    """Before 4.1 it expires a lease by the file's age, which is wrong where clocks disagree."""
    import filelock

    return tuple(map(int, filelock.__version__.split(".")[:2])) < (4, 1)

"""Messages to the user, with control characters in their own text escaped."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from runmgr import streams
from runmgr.credentials import scrub
from runmgr.errors import RunError, RunWarning

# Control characters, bidirectional overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line that cannot move the cursor or colour the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], scrub(str(text)))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def notice(text: str) -> None:
    start = "\n" if getattr(sys.stderr, "is_mid_line", False) else ""  # Of a progress bar.
    streams.write(sys.stderr, f"{start}runmgr: {printable_lines(text)}\n", flush=True)


def say(text: str) -> None:
    """Print a line on stdout. It is dropped if stdout is closed or broken."""
    streams.write(sys.stdout, f"{printable(text)}\n", flush=True)


def warn(text: str) -> None:
    warnings.warn(printable_lines(text), RunWarning, stacklevel=2)


def suggestion(word: object, choices: Iterable[object]) -> str:
    """A sentence, with its leading space, that names the nearest choice; or nothing."""
    import difflib

    nearest = difflib.get_close_matches(str(word), [str(choice) for choice in choices], 1, 0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listed(items: Iterable[object], most: int = 6) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest or "none"


def number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count:,} batches"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


@contextmanager
def failing_to(action: str, advice: str = "") -> Iterator[None]:
    """Turn what the operating system refuses into an error that says what was being done."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        message = f"Cannot {action}: {error.strerror or error}{where}. {advice}"
        raise RunError(message.rstrip()) from error

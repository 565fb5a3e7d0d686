"""URLs of object stores, taken apart so that their credentials go no further."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from runmgr.errors import ConfigError

# `Path` turns `s3://` into `s3:/`, so accept both. A secret may hold an unescaped slash or @.
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+]*(?=://)|s3|gs|az|file):(?://|(?=/))"
    r"(?:/?(?P<login>[^/@:]*:[^@]*(?:@[^/@]*)*|[^/]+)@)?(?P<path>[^?]*)(?:\?(?P<query>.*))?",
    re.DOTALL,
)


class Url(NamedTuple):
    """The parts of a URL. As text, it leaves out the credentials."""

    scheme: str
    path: str
    user: str = ""
    password: str = ""
    query: str = ""

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def has_credentials(self) -> bool:
        return bool(self.user or self.password or self.query)


def parse(text: str) -> Url | None:
    """The URL's parts, or None for anything else, such as a name or a path."""
    if not (match := _URL.fullmatch(text)):
        return None
    if (scheme := match["scheme"].lower()) == "file":
        return Url(scheme, "/" + text.partition(":")[2].lstrip("/"))
    if ":" in match["path"].lstrip("/").partition("/")[0]:  # A login that was cut off at its @.
        return Url(scheme, "", password=match["path"])
    user, _, password = (match["login"] or "").partition(":")
    query = match["query"] or ""
    return Url(scheme, match["path"].strip("/"), unquote(user), unquote(password), query)


def without_credentials(text: str) -> str:
    """Returns the text of a setting, or raises if it holds credentials, without showing them."""
    if (url := parse(text)) and url.has_credentials:
        raise ConfigError(
            f"The URL {url} was given with credentials, which would be stored with the run's "
            "settings. Remove them from the URL, and set them in the environment (for S3: "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY). The URL in RUNMGR_MIRROR may include "
            "them, because it is not stored."
        )
    return text

"""Where a mirror is."""

import os
from pathlib import Path
from typing import NamedTuple

from runmgr.config import urls
from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.config.urls import Url
from runmgr.errors import ConfigError
from runmgr.mirror.folder import HEADS, Folder
from runmgr.mirror.stores import Store
from runmgr.store.paths import PathLike, RunFolder, shown

_CREDENTIALS = {"s3": "s3://KEY:SECRET@BUCKET/PATH", "gs": "gs://BUCKET/PATH"}


class Address(NamedTuple):
    """A mirror, or a run in one. As text, it has no credentials."""

    url: Url

    def __repr__(self) -> str:
        return shown(Path(self.url.path)) if self.is_folder else str(self.url)

    @property
    def is_folder(self) -> bool:
        return self.url.scheme == "file"

    def child(self, name: str) -> "Address":
        return Address(self.url._replace(path=f"{self.url.path.rstrip('/')}/{name}"))

    def require_apart(self, folder: RunFolder) -> None:
        here, there = folder.path.resolve(), Path(self.url.path).resolve()
        if self.is_folder and (here.is_relative_to(there) or there.is_relative_to(here)):
            raise ConfigError(
                f"{folder} and its mirror {self} would overlap. Keep the mirror apart from the "
                "folder of runs, on another disk."
            )

    def open(self) -> Store:
        if self.is_folder:
            return Folder(Path(self.url.path))
        from runmgr.mirror.bucket import Bucket

        return Bucket(self.url)


def parse(given: PathLike) -> Address:
    text = os.fspath(given)
    url = urls.parse(text) or Url("file", text)
    if url.scheme == "file":
        return Address(url._replace(path=os.path.abspath(os.path.expanduser(url.path))))
    if url.scheme not in ("s3", "gs", "az") or not url.path:
        raise ConfigError(
            f"{url} cannot be a mirror. Give s3://BUCKET/PATH, gs://BUCKET/PATH, "
            "az://CONTAINER/PATH or a folder."
        )
    is_login = url.scheme == "s3" and url.user and url.password and not url.query
    if url.has_credentials and url.scheme in _CREDENTIALS and not is_login:
        raise ConfigError(
            f"The URL {url} has a login or a query that cannot be used. Write it as "
            f"{_CREDENTIALS[url.scheme]}, or set the credentials in the environment."
        )
    return Address(url)


def is_mirrored(reference: PathLike) -> bool:
    """Whether this names a run in a mirror, and not one on the disk. It makes no request."""
    text = os.fspath(reference)
    return bool(urls.parse(text)) or os.path.isdir(Path(text, HEADS).expanduser())


def of_run(folder: RunFolder, values: Values | None) -> Address | None:
    """Where the run is mirrored under these hyperparameters, if anywhere."""
    default = os.environ.get("RUNMGR_MIRROR")
    chosen = read_settings(values or {}).mirror or default
    if not chosen or "off" in (chosen, default):
        return None
    address = parse(chosen).child(folder.name)
    address.require_apart(folder)
    return address

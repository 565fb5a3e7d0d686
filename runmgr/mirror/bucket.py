"""A mirror in S3, Google Cloud Storage or Azure, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from runmgr.config.urls import Url
from runmgr.errors import ConfigError
from runmgr.mirror.layout import HEAD, KEY, PIECES
from runmgr.mirror.stores import RefusedError, StoreError, Version

try:
    from obstore import exceptions
    from obstore.store import AzureStore, GCSStore, S3Store
except ImportError:
    raise ConfigError(
        "A mirror in an object store needs obstore. "
        'In your clone of runmgr, run:  pip install ".[mirror]"'
    ) from None

HEAD_TIMEOUT = 15.0
PIECE_TIMEOUT = 120.0

# Few and quick, because our callers also try again, and they tell the user about it.
RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
_CAUSES = {
    "timed out": "it does not answer",
    "timedout": "it does not answer",
    "builder error": "its endpoint is not a valid https address (for http: AWS_ALLOW_HTTP=true)",
    "/latest/api/token": "no credentials were found",
    "dns error": "its host is unknown",
    "certificate": "its certificate is not trusted",
    "connect": "there is no connection",
}
_users: set[int] = set()  # The processes that have made a request.


def _client(url: Url, timeout: float) -> Any:
    bucket, _, prefix = url.path.partition("/")
    limits = {"timeout": f"{round(timeout * 1000)}ms"}
    options: dict[str, Any] = {"prefix": prefix or None, "retry_config": RETRIES}
    if url.scheme == "s3":
        if url.user:
            options |= {"access_key_id": url.user, "secret_access_key": url.password}
        # As `client_options`, the limits would displace what the environment says, such as a proxy.
        # Signing the payload would hash every byte once more, on the cores that train.
        return S3Store(bucket, unsigned_payload=True, **options, **limits)  # type: ignore[arg-type]
    options["client_options"] = limits
    if url.scheme == "gs":
        return GCSStore(bucket, **options)
    login = {"account_name": url.user, "account_key": url.password, "sas_key": url.query}
    options |= {key: value for key, value in login.items() if value}
    return AzureStore(bucket, **options)


def _failure(error: Exception) -> StoreError:
    """In our own words, since the library's and the server's messages can contain credentials."""
    text = str(error)
    if answer := re.search(r"status code: ((\d{3})[A-Za-z ]*)", text):
        code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        is_final = answer[2] in ("400", "401", "403", "404") and "RequestTimeout" not in text
        kind = RefusedError if is_final else StoreError
        return kind(f"it answered {answer[1]}" + (f" ({code[1]})" if code else ""))
    causes = (cause for sign, cause in _CAUSES.items() if sign in text.lower())
    return StoreError(next(causes, f"the request failed ({type(error).__name__})"))


@contextmanager
def _asking() -> Iterator[None]:
    if _users - {os.getpid()}:
        # The library's threads are not inherited, and a request would wait for them for ever.
        raise RefusedError(
            "this process was forked from one that had used an object store; "
            'start it with multiprocessing\'s "spawn" method'
        )
    _users.add(os.getpid())
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        raise _failure(error) from None


def _version(meta: Any) -> Version:
    return {key: meta[key] for key in ("e_tag", "version") if meta[key]}


class Bucket:
    """The objects under one prefix. The head is swapped by a conditional write."""

    def __init__(self, url: Url) -> None:
        try:
            self._quick, self._bulk = _client(url, HEAD_TIMEOUT), _client(url, PIECE_TIMEOUT)
        except (exceptions.BaseError, ValueError):
            raise ConfigError(
                f"Cannot use {url} as a mirror. Check its name, and the store's settings and "
                "credentials in the environment."
            ) from None

    def _fetch(self, client: Any, path: str) -> tuple[Any, Version] | None:
        with _asking():
            try:
                found = client.get(path)
            except FileNotFoundError as error:
                if re.search("<Code>(NoSuchBucket|ContainerNotFound)<", str(error)):
                    raise
                return None
            version = _version(found.meta)
            return found.bytes(), version

    def head(self) -> tuple[bytes, Version] | None:
        found = self._fetch(self._quick, HEAD)
        return found and (bytes(found[0]), found[1])

    def swap(self, data: bytes, expected: Version | None) -> Version | None:
        with _asking(), suppress(exceptions.PreconditionError, exceptions.AlreadyExistsError):
            return _version(self._quick.put(HEAD, data, mode=expected or "create"))
        return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        # Not multipart: a killed upload would leave parts that cost money and are never listed.
        with _asking():
            self._bulk.put(f"{PIECES}/{key}", data, use_multipart=False)

    def get(self, key: str) -> memoryview | None:
        found = self._fetch(self._bulk, f"{PIECES}/{key}")
        return found and memoryview(found[0])

    def sizes(self) -> dict[str, int]:
        with _asking():
            found = self._quick.list(PIECES).collect()
        sizes = {each["path"].removeprefix(f"{PIECES}/"): each["size"] for each in found}
        return {key: size for key, size in sizes.items() if KEY.fullmatch(key)}

    def delete(self, keys: list[str]) -> None:
        # Some stores stop at a piece that is already gone. The next listing finds the others.
        with _asking(), suppress(FileNotFoundError):
            self._bulk.delete([f"{PIECES}/{key}" for key in keys])

    def children(self) -> list[str]:
        with _asking():
            found = self._quick.list_with_delimiter()["common_prefixes"]
        return [each.rpartition("/")[2] for each in found]

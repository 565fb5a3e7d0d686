"""A mirror in S3, Google Cloud Storage or Azure, through obstore."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from runmgr.config.urls import Url
from runmgr.errors import ConfigError
from runmgr.mirror.layout import HEAD, KEY, PIECES, new_key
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

TRIES = 3  # Few, because our callers also try again, and they tell the user about it.
_GCS_PAUSE = 1.1  # It takes one write a second to an object.
_PROFILES = 'To use a profile of ~/.aws:  eval "$(aws configure export-credentials --format env)"'

# Asking again will not mend these.
_MISTAKES = {
    "builder error": "its endpoint is not a valid https address (for http: AWS_ALLOW_HTTP=true)",
    "/latest/api/token": f"no credentials were found. {_PROFILES}",
    "incorrectly configured region": "it lies in another region than AWS_REGION says",
    "certificate": "its certificate is not trusted",
}
_CAUSES = {
    "timed out": "it does not answer",
    "timedout": "it does not answer",
    "dns error": "its host is unknown",
    "connect": "there is no connection",
}
_users: set[int] = set()  # The processes that have made a request.


@functools.lru_cache(8)
def _client(bucket: Url, timeout: float, environment: object) -> Any:
    """One serves all runs of a bucket, since each has to find its own credentials."""
    # A request that has timed out is tried again only while `retry_timeout` has not passed.
    retries = {"max_retries": TRIES - 1, "retry_timeout": timedelta(seconds=TRIES * timeout)}
    # As `client_options`, the limit would displace what the environment says, such as a proxy.
    options: dict[str, Any] = {"retry_config": retries, "timeout": f"{round(timeout * 1000)}ms"}
    if bucket.scheme == "s3":
        if bucket.user:
            options |= {"access_key_id": bucket.user, "secret_access_key": bucket.password}
        elif os.environ.get("AWS_PROFILE") and "AWS_ACCESS_KEY_ID" not in os.environ:
            raise ConfigError(f"AWS_PROFILE is set, which the mirror cannot follow. {_PROFILES}")
        # Signing the payload would hash every byte once more, on the cores that train.
        return S3Store(bucket.path, unsigned_payload=True, **options)
    if bucket.scheme == "gs":
        return GCSStore(bucket.path, **options)
    login = {"account_name": bucket.user, "account_key": bucket.password, "sas_key": bucket.query}
    options |= {key: value for key, value in login.items() if value}
    return AzureStore(bucket.path, **options)


def _failure(error: Exception) -> StoreError:
    """In our own words, since the library's and the server's messages can contain credentials."""
    text = str(error)
    if answer := re.search(r"status code: ((\d{3})[A-Za-z ]*)", text):
        code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        is_final = answer[2] in ("400", "401", "403", "404") and "RequestTimeout" not in text
        kind = RefusedError if is_final else StoreError
        return kind(f"it answered {answer[1]}" + (f" ({code[1]})" if code else ""))
    if mistake := next((each for sign, each in _MISTAKES.items() if sign in text.lower()), None):
        return RefusedError(mistake)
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


def _unquoted(version: Version) -> Version:
    return version | {"e_tag": version["e_tag"].strip('"')}


class Bucket:
    """The objects under one prefix. The head is swapped by a conditional write."""

    def __init__(self, url: Url) -> None:
        name, _, prefix = url.path.partition("/")
        self._scheme, self._prefix = url.scheme, f"{prefix}/" if prefix else ""
        self._spell: Callable[[Version], Version] | None = None  # As the store wants a version.
        self._next_swap = 0.0
        try:
            self._quick, self._bulk = (
                _client(url._replace(path=name), timeout, frozenset(os.environ.items()))
                for timeout in (HEAD_TIMEOUT, PIECE_TIMEOUT)
            )
        except (exceptions.BaseError, ValueError):
            raise ConfigError(
                f"Cannot use {url} as a mirror. Check its name, and the store's settings and "
                "credentials in the environment."
            ) from None

    def _piece(self, key: str) -> str:
        return f"{self._prefix}{PIECES}/{key}"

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
        found = self._fetch(self._quick, self._prefix + HEAD)
        return found and (bytes(found[0]), found[1])

    def _put_if(self, path: str, data: bytes, mode: Any) -> Version | None:
        with _asking(), suppress(exceptions.PreconditionError, exceptions.AlreadyExistsError):
            return _version(self._quick.put(path, data, mode=mode))
        return None

    def _try_conditions(self) -> Callable[[Version], Version]:
        """Some stores that speak S3 take an ETag only without quotes, and some ignore it."""
        path = f"{self._prefix}.trial-{new_key()}"
        try:
            version: Any = self._put_if(path, b"", "overwrite")
            for spell in (dict, _unquoted):
                if self._put_if(path, b"", spell({"e_tag": f'"{new_key()}"'})):
                    break
                if self._put_if(path, b"", spell(version)):
                    return spell
        finally:
            with suppress(StoreError), _asking():
                self._quick.delete(path)
        raise RefusedError("it does not support conditional writes (If-Match)")

    def swap(self, data: bytes, expected: Version | None) -> Version | None:
        self._spell = self._spell or (self._try_conditions() if self._scheme == "s3" else dict)
        if self._scheme == "gs":
            time.sleep(max(self._next_swap - time.monotonic(), 0))
        found = self._put_if(
            self._prefix + HEAD, data, self._spell(expected) if expected else "create"
        )
        self._next_swap = time.monotonic() + _GCS_PAUSE
        return found

    def put(self, key: str, data: bytes | memoryview) -> None:
        # Not multipart: a killed upload would leave parts that cost money and are never listed.
        with _asking():
            self._bulk.put(self._piece(key), data, use_multipart=False)

    def get(self, key: str) -> memoryview | None:
        found = self._fetch(self._bulk, self._piece(key))
        return found and memoryview(found[0])

    def sizes(self) -> dict[str, int]:
        with _asking():
            found = self._quick.list(self._prefix + PIECES).collect()
        sizes = {each["path"].removeprefix(self._piece("")): each["size"] for each in found}
        return {key: size for key, size in sizes.items() if KEY.fullmatch(key)}

    def delete(self, keys: list[str]) -> None:
        with _asking():
            try:
                self._bulk.delete(list(map(self._piece, keys)))
            except FileNotFoundError:  # Some stores stop at a piece that is already gone.
                for key in keys:
                    with suppress(FileNotFoundError):
                        self._bulk.delete(self._piece(key))

    def delete_head(self) -> None:
        with _asking(), suppress(FileNotFoundError):
            self._quick.delete(self._prefix + HEAD)

    def children(self) -> list[str]:
        with _asking():
            found = self._quick.list_with_delimiter(self._prefix or None)["common_prefixes"]
        return [each.rpartition("/")[2] for each in found]

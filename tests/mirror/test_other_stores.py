"""Stores that differ from Amazon's, as a stand-in on loopback that does what they are known to."""

import collections
import hashlib
import http.server
import os
import re
import time
from pathlib import Path

import pytest

from runmgr.config import urls
from runmgr.mirror import address, bucket
from tests.mirror.mirrors import count, steps, wipe
from tests.support import Child, cli, in_child, refused, wait_until
from tests.trainings import experiment


class Handler(http.server.BaseHTTPRequestHandler):
    """The name of the bucket says how it behaves."""

    objects, asked = {}, collections.Counter()

    def log_message(self, *arguments):
        with open("requests", "a") as file:
            file.write(f"{self.command} {self.path}\n")

    def answer(self, status, body=b"", tag=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        for name, value in (headers | ({"ETag": f'"{tag}"'} if tag else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def tag(self):
        return self.path in self.objects and hashlib.md5(self.objects[self.path]).hexdigest()

    def do_GET(self):
        self.asked[self.path] += 1
        if self.path.startswith("/elsewhere"):
            return self.answer(301)
        if "list-type" in self.path:
            return self.answer(200, b"<ListBucketResult></ListBucketResult>")
        if self.path.startswith("/slow") and "pieces" in self.path and self.asked[self.path] == 1:
            return time.sleep(60)
        return (
            self.answer(200, self.objects[self.path], self.tag())
            if self.tag()
            else self.answer(404)
        )

    def do_PUT(self):
        body, wanted = (
            self.rfile.read(int(self.headers["Content-Length"])),
            self.headers["If-Match"],
        )
        have = self.tag() if self.path.startswith("/ceph") else f'"{self.tag()}"'
        is_wrong = wanted not in (None, have) or (self.headers["If-None-Match"] and self.tag())
        if is_wrong and not self.path.startswith("/careless"):
            return self.answer(412)
        self.objects[self.path] = body
        return self.answer(200, tag=self.tag())

    def do_DELETE(self):
        self.answer(404 if self.objects.pop(self.path, None) is None else 204)

    def do_POST(self):
        """A bulk delete, which stops at a key that is missing."""
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        for key in re.findall("<Key>(.*?)</Key>", body):
            if self.objects.pop(f"{self.path.partition('?')[0]}/{key}", None) is None:
                return self.answer(404)
        done = "".join(f"<Deleted>{key}</Deleted>" for key in re.findall("<Key>.*?</Key>", body))
        return self.answer(200, f"<DeleteResult>{done}</DeleteResult>".encode())


def serve():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Path("draft").write_text(str(server.server_port))
    os.rename("draft", "port")
    server.serve_forever()


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    Child(serve)
    wait_until(Path("port").exists)
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{Path('port').read_text()}"
    settings = {"ENDPOINT_URL": endpoint, "ALLOW_HTTP": "true", "REGION": "us-east-1"}
    for name, value in (
        settings | {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return endpoint


@pytest.mark.parametrize("name", ["amazon", "ceph"])
def test_a_store_gets_etags_with_or_without_quotes_as_it_wants_them(name):
    mirror = {"RUNMGR_MIRROR": f"s3://{name}/x"}
    assert "failed" not in in_child(count, "run", 3, env=mirror).err
    before = steps()
    wipe()
    cli("pull", f"s3://{name}/x/run", "--root", ".")
    assert steps() == before


@pytest.mark.parametrize(
    ("name", "cause"), [("careless", "conditional writes"), ("elsewhere", "AWS_REGION")]
)
def test_a_store_that_cannot_serve_stops_the_run_before_it_trains(name, cause):
    experiment()
    assert cause in refused("launch", "tiny", code=1, env={"RUNMGR_MIRROR": f"s3://{name}"})
    assert not steps("runs/tiny_seed0")


def test_a_profile_is_refused_rather_than_passed_over(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "export-credentials" in in_child(address.parse("s3://amazon/x").open, code=1).err


def test_a_request_that_times_out_is_sent_again():
    def fetch():
        bucket.PIECE_TIMEOUT = 11  # The library's own limit for retries is ten seconds.
        (store := address.parse("s3://slow/x").open()).put("a", b"data")
        assert store.get("a") == b"data"

    in_child(fetch)


def test_a_piece_that_is_already_gone_does_not_keep_the_others():
    def delete():
        store = address.parse("s3://amazon/x").open()
        for key in "ac":
            store.put(key, b"data")
        store.delete(["a", "b", "c"])
        assert [store.get(key) for key in "ac"] == [None, None]

    in_child(delete)


def test_runs_share_their_clients_and_lie_where_obstores_own_prefix_puts_them():
    name = "a group/ü 100%#"

    def write():
        stores = [bucket.Bucket(urls.Url("s3", f"amazon/{each}")) for each in (name, "other")]
        assert stores[0]._bulk is stores[1]._bulk
        stores[0].put("a", b"data")
        assert bucket.S3Store("amazon", prefix=name).get("pieces/a").bytes() == b"data"

    in_child(write)


def test_the_head_is_written_at_most_once_a_second_to_google(stand_in):
    def swap():
        store, waits = address.parse("s3://amazon/x").open(), []
        store._scheme, time.sleep = "gs", waits.append
        store.swap(b"2", store.swap(b"1", None))
        assert waits[0] == 0 < waits[1]

    in_child(swap)

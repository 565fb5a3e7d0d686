"""Trackers on loopback, for the real clients to talk to.

MLflow's server is the real one, on SQLite. W&B's cannot be had, so a stand-in answers the few
requests that its client makes. Both misbehave as the file `fault` in their folder says.
"""

import gzip
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from werkzeug import Request, Response
from werkzeug.serving import make_server


class Remote:
    """What a test sees of a tracker. A point is (step, name, value)."""

    def __init__(self, folder, url=None):
        self.folder, self.url = Path(folder), url

    def misbehave(self, fault):
        (self.folder / "fault").write_text(fault)


class Mlflow(Remote):
    name = "mlflow"

    @property
    def env(self):
        return {"MLFLOW_TRACKING_URI": self.url}

    def query(self, text, *arguments):
        with closing(sqlite3.connect(self.folder / "mlflow.db", timeout=60)) as database:
            return database.execute(text, arguments).fetchall()

    def _of(self, id, table, columns):
        runs = self.query("select run_uuid from tags where key = 'runmgr.id' and value = ?", id)
        assert len(runs) <= 1
        return runs and self.query(f"select {columns} from {table} where run_uuid = ?", *runs[0])

    def points(self, id):
        return sorted(self._of(id, "metrics", "step, key, iif(is_nan, 'nan', value)"))

    def hparams(self, id):
        return dict(self._of(id, "params", "key, value"))

    def tags(self, id):
        return dict(self._of(id, "tags", "key, value"))

    def ending(self, id):
        ((status,),) = self._of(id, "runs", "status")
        return {"KILLED": "stopped"}.get(status, status.lower())


class Wandb(Remote):
    name = "wandb"

    @property
    def env(self):
        return {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",
        }

    def run(self, id):
        path = self.folder / f"{id}.json"
        return json.loads(path.read_text()) if path.exists() else _new_run()

    def points(self, id):
        rows = [json.loads(line) for line in self.run(id)["history"]]
        return sorted(
            (row["_step"], name, value if value == value else "nan")
            for row in rows
            for name, value in row.items()
            if name not in ("_step", "_runtime", "_timestamp")
        )

    def hparams(self, id):
        config = json.loads(self.run(id)["config"])
        return {name: each["value"] for name, each in config.items() if name != "_wandb"}

    def ending(self, id):
        return {0: "finished", 1: "failed", 75: "stopped"}.get(self.run(id).get("exitcode"))


def _new_run():
    return {"history": [], "config": "{}", "summary": "{}"}


def _wandb_stand_in(folder):
    remote = Wandb(folder)

    def store(id, run):
        (scratch := folder / os.urandom(8).hex()).write_text(json.dumps(run))
        scratch.replace(folder / f"{id}.json")

    def graphql(query, given, host):
        project = {"id": "1", "name": given.get("project"), "entity": {"id": "1", "name": "team"}}
        if "upsertBucket" in query:
            id = given.get("name") or given["id"]
            run = remote.run(id)
            known = {
                key: given[key] for key in ("config", "project", "displayName") if given.get(key)
            }
            store(id, run := run | known)
            bucket = {"id": id, "name": id, "displayName": run.get("displayName")}
            bucket |= {"project": project, "historyLineCount": len(run["history"])}
            return {"upsertBucket": {"bucket": bucket}}
        if "createRunFiles" in query:
            uploads = [{"name": name, "uploadUrl": f"{host}upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": uploads}}
        if "RunResumeStatus" in query:
            id = given["name"]
            run = remote.run(id)
            bucket = {
                "id": id,
                "name": id,
                "config": run["config"],
                "summaryMetrics": run["summary"],
                "historyLineCount": len(run["history"]),
                "historyTail": json.dumps(run["history"][-1:]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "wandbConfig": '{"t": {}}',
            }
            return {"model": project | {"bucket": bucket if "project" in run else None}}
        return {"viewer": {"id": "1", "entity": "team"}} if "viewer" in query else {}

    def stream(id, body):
        run, files = remote.run(id), body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            start = history["offset"]
            run["history"][start : start + len(history["content"])] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        store(id, run | {key: body[key] for key in ("exitcode", "preempting") if key in body})
        return {}

    @Request.application
    def app(request):
        if request.path == "/upload":
            return Response()
        is_packed = request.content_encoding == "gzip"
        body = json.loads(gzip.decompress(request.data) if is_packed else request.data)
        name = (body.get("variables") or {}).get("name")
        if "upsertBucket" in body.get("query", "") and (folder / f"{name}.deleted").exists():
            cause = f"run {name} was previously created and deleted; try a new run id"
            return Response(json.dumps({"errors": [{"message": cause}]}), 409)
        with lock:
            if request.path == "/graphql":
                answer = {
                    "data": graphql(body["query"], body.get("variables") or {}, request.host_url)
                }
            else:
                answer = stream(request.path.split("/")[-2], body)
        return Response(json.dumps(answer), content_type="application/json")

    lock = threading.Lock()
    return app


def _mlflow_server(folder):
    from mlflow.server import app, handlers

    handlers.initialize_backend_stores(
        f"sqlite:///{folder}/mlflow.db", default_artifact_root=str(folder / "artifacts")
    )
    return app


def _with_faults(app, folder):
    remote = Remote(folder)
    remote.misbehave("")

    def faulty(environ, start):
        is_data = environ["PATH_INFO"].endswith(("/log-batch", "/file_stream"))
        fault = (folder / "fault").read_text()
        if fault == "hang" or (fault == "hang on data" and is_data):
            (folder / "hanging").touch()
            while (folder / "fault").read_text() == fault:
                time.sleep(0.1)
            return Response(status=503)(environ, start)
        if fault == "down" or (fault == "refuse data" and is_data):
            return Response(status=503 if fault == "down" else 403)(environ, start)
        if fault == "lose an answer" and is_data:
            Response.from_app(app, environ, buffered=True)
            remote.misbehave("")
            return Response(status=502)(environ, start)
        return app(environ, start)

    return faulty


@contextmanager
def serving(kind, folder):
    command = [sys.executable, "-P", __file__, kind.name, folder]
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            yield kind(folder, f"http://127.0.0.1:{int(server.stdout.readline())}")
        finally:
            server.kill()


def offline_records(folder):
    """The records in one of W&B's offline folders, whose file is a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("*.wandb")
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : (at := at + 7 + size)]
        if part in (1, 4):  # Whole, or the last of several.
            yield Record.FromString(record)
            record = b""


if __name__ == "__main__":
    home = Path(sys.argv[2])
    application = (_mlflow_server if sys.argv[1] == "mlflow" else _wandb_stand_in)(home)
    listener = make_server("127.0.0.1", 0, _with_faults(application, home), threaded=True)
    print(listener.port, flush=True)
    listener.serve_forever()

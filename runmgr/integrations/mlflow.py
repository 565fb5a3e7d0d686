"""MLflow, as the setting `trackers` uses it. This runs in the process of `sending.py`."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from runmgr.config import yaml_io
from runmgr.config.hparams import flatten
from runmgr.integrations.sending import Step, Subject
from runmgr.messages import printable
from runmgr.store import files

_ID_TAG = "runmgr.id"
_NOW_TAG = "runmgr.now."  # A parameter cannot be changed, so its present value is a tag.
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_KEY = 200
_LONGEST_VALUE = 6000


class _Keys(dict[str, str]):
    """Maps names to distinct keys that MLflow accepts. The same order gives the same keys."""

    def __missing__(self, name: str) -> str:
        parts = re.sub(r"[^/\w.\- :]", "_", name[:_LONGEST_KEY]).split("/")
        key = "/".join(re.sub(r"^\.+$|^\.\.|^$", "_", part) for part in parts)
        while key in self.values():
            key += "_"
        self[name] = key
        return key


class _MlflowClient:
    """The MLflow run that carries our run's id as a tag."""

    def __init__(self, subject: Subject) -> None:
        self._client = MlflowClient()
        run = self._find_or_create(subject)
        self._id = run.info.run_id
        self._keys = _Keys()
        # The last step of each metric, as a request may have been cut off in the middle of a step.
        self._sent = {each.key: each.step for each in run.data.to_proto().metrics}
        self.last_step = max(self._sent.values(), default=-1)
        self.place = f"sending to run {self._id} at {self._client.tracking_uri}"
        self._client.update_run(self._id, status="RUNNING")
        self._send_hparams(subject, run)

    def _find_or_create(self, subject: Subject) -> Run:
        experiment = self._experiment()
        query = f"tags.`{_ID_TAG}` = '{subject.id}'"
        found = self._client.search_runs([experiment], query, order_by=["start_time ASC"])
        if found:
            return self._client.get_run(found[0].info.run_id)
        name = printable(subject.folder.path.name)
        return self._client.create_run(experiment, tags={_ID_TAG: subject.id}, run_name=name)

    def _experiment(self) -> str:
        # The id first: `mlflow.set_experiment` exports it, to overrule the name.
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runmgr"
        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(name))
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # Another run was quicker.
                return str(found.experiment_id)
            raise

    def _send_hparams(self, subject: Subject, run: Run) -> None:
        keys, params, tags = _Keys(), [], []
        for name, value in flatten(subject.hparams).items():
            text = printable(value if isinstance(value, str) else yaml_io.dump_inline(value))
            key, text = keys[name], text[:_LONGEST_VALUE]
            if key not in run.data.params:
                params.append(Param(key, text))
            elif text != run.data.tags.get(_NOW_TAG + key, run.data.params[key]):
                tags.append(RunTag(_NOW_TAG + key, text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send(self, steps: list[Step]) -> int:
        now = round(time.time() * 1000)
        metrics = [
            Metric(self._keys[name], value, now, step.number)
            for step in steps
            for name, value in step.values.items()
            if step.number > self._sent.get(self._keys[name], -1)
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        return len(metrics)

    def finish(self, last: Step, ending: str) -> None:
        self.send([last])
        self._client.set_terminated(self._id, _STATUS[ending])


def _create_database(uri: str) -> None:
    """Create a SQLite store atomically. MLflow's own way breaks on a kill or a second run."""
    match = re.fullmatch(r"sqlite:///([^?%]+)", uri)
    if not match or (path := Path(match[1])).exists():
        return
    files.make_folder(path.parent)
    scratch = path.with_name(files.scratch_name())
    try:
        MlflowClient(f"sqlite:///{scratch}").search_experiments()
        with suppress(OSError):  # Another run was quicker, or the disk has no links.
            os.link(scratch, path)
    finally:
        files.discard(scratch)


def connect(subject: Subject) -> _MlflowClient:
    # No blind retries: a request whose answer was lost may have been carried out. Our own retry
    # first asks the server what it has.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    _create_database(get_tracking_uri())
    return _MlflowClient(subject)

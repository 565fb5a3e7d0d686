"""Every path in a run's folder, and how names lead to folders."""

import os
import re
from contextlib import suppress
from pathlib import Path

from runmgr.config import urls
from runmgr.errors import ConfigError
from runmgr.messages import listed, suggestion
from runmgr.store import files
from runmgr.store.nearest import nearest_folder

FORMAT = 3  # Of the checkpoints and the `run.json` that this release writes.
MANIFEST = "checkpoint.json"
FROZEN_NOTE = ".runmgr-source.json"  # In `code`.
TRAINER_STATE = "trainer_state"
_CHECKPOINT = re.compile(r"[0-9]{6,}_.*Z_step[0-9]+.*")

PathLike = str | os.PathLike[str]


class RunFolder:
    """The paths of one run."""

    def __init__(self, path: PathLike, name: str | None = None) -> None:
        # Absolute, so that a later chdir in the user's code changes nothing.
        self.path = Path(os.path.abspath(path))
        self._name = name

    def __str__(self) -> str:
        return shown(self.path)

    @property
    def name(self) -> str:
        """The name with its groups, as in `paper/base`. Outside the root: the folder's name."""
        if self._name:
            return self._name
        with suppress(OSError):
            noted = os.fsdecode(self._name_note.read_bytes())
            if str(self.path).endswith(f"/{noted}"):  # Else it has been moved or copied.
                return noted
        root = Path(os.path.abspath(runs_root(None)))
        return str(self.path.relative_to(root)) if root in self.path.parents else self.path.name

    @property
    def _name_note(self) -> Path:
        return self.path / ".name"

    def keep_name(self) -> None:
        """Write the run's name down if its path does not show it. A job gets only the path."""
        is_new = "/" in self.name and not self._name_note.exists()
        if is_new or self.name != RunFolder(self.path).name:
            files.make_folder(self.path)
            files.replace_text(self._name_note, self.name)

    @property
    def hparams(self) -> Path:
        return self.path / "hparams.yaml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def annotations(self) -> Path:
        return self.path / "annotations"

    @property
    def followers(self) -> Path:
        return self.path / ".followers"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def code_log(self) -> Path:
        return self.logs / "code.jsonl"

    @property
    def progress(self) -> Path:
        return self.logs / "progress.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def lease(self) -> Path:
        return self.path / ".lease"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def job(self) -> Path:
        return self.path / "slurm.json"

    @property
    def job_script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def job_log(self) -> Path:
        return self.logs / "slurm.log"

    def output(self, rank: int = 0) -> Path:
        return self.logs / (f"rank{rank}.log" if rank else "output.log")

    def stop_request(self, token: str | None) -> Path:
        return self.path / f".stop-{token}"

    def rendezvous(self, job_step: str) -> Path:
        return self.path / f".rendezvous-{job_step}"

    def exists(self) -> bool:
        # Lightning's log folders hold an hparams.yaml and checkpoints/ too, but never this.
        return os.path.isfile(self.record) or (
            os.path.isfile(self.hparams) and os.path.isfile(self.metrics)
        )

    def argument(self) -> str:
        """What to type for this run in a command."""
        import shlex

        root = Path(os.path.abspath(runs_root(None)))
        under_root = self.path.is_relative_to(root) and self.path != root
        return shlex.quote(str(self.path.relative_to(root)) if under_root else str(self))


def state_file(name: str, rank: int = 0) -> str:
    """Where, within a checkpoint, a rank keeps a module or its trainer state."""
    safe = "".join(
        char if char.isalnum() or char in "_-." else "".join(f"%{b:02X}" for b in char.encode())
        for char in name
    )
    return f"rank{rank}/{safe}.safetensors" if rank else f"{safe}.safetensors"


def shown(path: Path) -> str:
    return str(path).removeprefix(f"{os.getcwd()}/")


def runs_root(root: PathLike | None) -> Path:
    chosen = root or os.environ.get("RUNMGR_ROOT") or "runs"
    if url := urls.parse(os.fspath(chosen)):
        raise ConfigError(
            f"The root of the runs must be a folder, not {url}. To keep copies there, set "
            "RUNMGR_MIRROR. To list those, use `runmgr ls URL`."
        )
    return Path(chosen).expanduser()


def named_run(name: str, root: PathLike | None) -> RunFolder:
    """The folder for a name, which may have groups (`paper/baseline`) but stays in the root."""
    parts = name.split("/")
    if any(not part or part.startswith(".") or "\0" in part for part in parts):
        raise ConfigError(
            f"{name!r} cannot name a run: no part of a name may be empty or start with a dot. "
            "To keep runs in another folder, use --root."
        )
    if any(len(os.fsencode(part)) > 200 for part in parts):
        raise ConfigError(f"The name {name[:30]}... is over the limit of 200 bytes.")
    return RunFolder(runs_root(root) / name, name)


def all_runs(root: PathLike | None) -> dict[str, RunFolder]:
    """Every run under the root, by name. That includes runs inside another run's folder."""
    top = runs_root(root)
    found = {}
    pending = [("", os.fspath(top))] if top.is_dir() else []
    while pending:
        name, path = pending.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(path)}
        except (PermissionError, FileNotFoundError):
            if not name:
                raise
            continue
        may_be_run = name and ("run.json" in entries or "metrics.jsonl" in entries)
        if may_be_run and (folder := RunFolder(path)).exists():
            found[name] = folder
            # Frozen code is a copy of a repository, whose files may include runs.
            if "code" in entries and os.path.exists(f"{path}/code/{FROZEN_NOTE}"):
                del entries["code"]
        for part, entry in entries.items():
            if part.startswith(".") or not entry.is_dir() or _CHECKPOINT.fullmatch(part):
                continue
            inner = f"{name}/{part}" if name else part
            if not entry.is_symlink():
                pending.append((inner, entry.path))
            elif (folder := RunFolder(entry.path)).exists():
                found[inner] = folder
    return dict(sorted(found.items()))


def existing_run(run: PathLike, root: PathLike | None) -> RunFolder | None:
    candidates = (RunFolder(runs_root(root) / run), RunFolder(run))
    return next((folder for folder in candidates if folder.exists()), None)


def find_run(run: PathLike, root: PathLike | None) -> RunFolder:
    if folder := existing_run(run, root):
        return folder
    if url := urls.parse(os.fspath(run)):
        raise ConfigError(
            f"{url} is in a mirror, and this command needs the run on a disk: runmgr pull {url}"
        )
    names = all_runs(root)
    for path in (runs_root(root) / run, Path(run)) if "/" in os.fspath(run) or not names else ():
        if (near := nearest_folder(path)) and RunFolder(near).exists():
            names = {str(near): RunFolder(near)}
    advice = suggestion(run, names) or (f" There are: {listed(names)}." if names else "")
    raise ConfigError(f"No run {run}, under {runs_root(root)} or as a path.{advice}")


def split_reference(reference: PathLike) -> tuple[str, str]:
    """`RUN@which` gives the run and which checkpoint. That is empty if the text names none."""
    run, _, which = os.fspath(reference).rpartition("@")
    return (run, which) if run and "/" not in which else (os.fspath(reference), "")

"""`init`: a first experiment."""

from pathlib import Path

from runmgr.config.experiment import FOLDER
from runmgr.errors import ConfigError
from runmgr.messages import failing_to

_TEMPLATES = Path(__file__).with_name("templates")


def init(name: str = "first") -> list[Path]:
    """Write `experiments/NAME.yaml` and `experiments/NAME.py`, which train as they are."""
    if not name.replace("-", "_").isidentifier():
        raise ConfigError(f"{name!r} cannot name an experiment: use letters, digits, _ and -.")
    paths = [FOLDER / f"{name}{suffix}" for suffix in (".yaml", ".py")]
    for path in paths:
        if path.exists():
            raise ConfigError(f"{path} already exists. Choose another name: runmgr init NAME")
    with failing_to(f"write to {FOLDER}"):
        FOLDER.mkdir(exist_ok=True)
        for path in paths:
            path.write_bytes((_TEMPLATES / f"first{path.suffix}").read_bytes())
    return paths

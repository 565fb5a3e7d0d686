"""`launch --test`: running a Solver in test mode on a checkpoint."""

from collections.abc import Sequence

from runmgr.checkpoint import find_checkpoint, list_checkpoints
from runmgr.commands.entry import call_entry, check_entry
from runmgr.commands.plans import plan_launch
from runmgr.config.hparams import merge
from runmgr.config.overrides import apply
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError
from runmgr.messages import notice
from runmgr.run import in_test_mode
from runmgr.store import retention
from runmgr.store.paths import PathLike, shown
from runmgr.store.snapshot import checkpoint_hparams, read_snapshot


def evaluate(
    experiment: PathLike,
    overrides: Sequence[str] = (),
    *,
    name: str | None = None,
    checkpoint: PathLike | None = None,
    root: PathLike | None = None,
) -> dict[str, float]:
    """What a Solver logs in test mode, on the run's best checkpoint or on the one named."""
    (plan,) = plan_launch(experiment, overrides, name, (), root)
    if plan.origin.script:
        raise ConfigError(f"--test needs an entry that is a Solver, and {experiment} is a script.")
    check_entry(plan.entry)
    if checkpoint is None:
        found = list_checkpoints(plan.folder)
        if not found:
            raise ConfigError(
                f"{plan.folder} has no checkpoint to test. Train it, or pass --checkpoint."
            )
        settings = read_settings(read_snapshot(plan.folder) or {})
        chosen = retention.best(found, settings) or found[-1]
    else:
        is_own = str(checkpoint).isdigit() or checkpoint in ("best", "latest")
        chosen = find_checkpoint(f"{plan.folder.path}@{checkpoint}" if is_own else checkpoint, root)
    notice(f"testing {shown(chosen.path)}")
    # The model is built as it was trained; an override, such as a beam width, is for this test.
    trained = checkpoint_hparams(chosen._manifest)
    values = apply(merge(plan.values or {}, trained), overrides)
    results: dict[str, float] = {}
    with in_test_mode(chosen, values, results) as run:
        call_entry(run, plan.entry, testing=True)
    return results

"""The Trainer of Lightning, with its checkpoints, logs and place in the data kept by a run."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from runmgr import compat
from runmgr.cluster import slurm
from runmgr.errors import ConfigError, Stopped
from runmgr.messages import notice
from runmgr.run import Run
from runmgr.store import provenance

try:
    from lightning import pytorch as _lightning
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}. In your clone of runmgr, run:  pip install ".[lightning]"', name=error.name
    ) from None

from runmgr.integrations._lightning import evaluation as _evaluation
from runmgr.integrations._lightning import starting as _starting
from runmgr.integrations._lightning.fit import Fit as _Fit
from runmgr.integrations._lightning.place import RunChoice as _Place

__all__ = ["RunMixin", "Trainer"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _CtrlC(BaseException):
    """Carries a KeyboardInterrupt past Lightning, which would turn it into exit status 1."""


_PACKAGE = _lightning.__name__
_OTHER = "lightning.pytorch" if _PACKAGE == "pytorch_lightning" else "pytorch_lightning"


def _other_package(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}. For the package {_OTHER}, write:  "
        f"from runmgr.integrations.{_OTHER.partition('.')[0]} import Trainer"
    )


def _refuse_other_package(*values: Any) -> None:
    for kind in map(type, values):
        if any(base.__module__.startswith(f"{_OTHER}.") for base in kind.__mro__):
            raise _other_package(f"{kind.__name__} is not built on {_PACKAGE}")


class RunMixin(_Base):
    """Makes a subclass of `lightning.Trainer` work in a run. It goes first among the bases."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _lightning.Trainer in cls.__mro__[: cls.__mro__.index(RunMixin)]:
            raise ConfigError(f"RunMixin must come first among the bases of {cls.__name__}.")

    def __init__(self, *arguments: Any, run: Run | None = None, **options: Any) -> None:
        """Takes the arguments of Lightning's Trainer.

        Args:
            run: By default the run that the code is inside, the launcher's, or one at
                ``default_root_dir``.
        """
        if not isinstance(self, _lightning.Trainer):
            raise _other_package(f"{type(self).__name__} is not a Trainer of {_PACKAGE}")
        callbacks = options.get("callbacks")
        _refuse_other_package(*callbacks if isinstance(callbacks, list) else [callbacks])
        super().__init__(*arguments, **options)
        self._join_run(run, options.get("default_root_dir"))

    def _join_run(self, run: Run | None, folder: Any) -> None:
        if refusal := compat.refusal_of(
            "lightning", _PACKAGE.partition(".")[0], _lightning.__version__
        ):
            raise ConfigError(refusal)
        self.run = run
        self._place = _Place(run, folder)
        self._fit: _Fit | None = None
        self._checkpoint_connector = _evaluation.Connector(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is sent the DataModule, and with it this Trainer.
        return vars(self) | {"run": None, "_place": None, "_fit": None}

    def fit(self, *arguments: Any, **options: Any) -> None:
        """Runs the full optimization routine, from the run's newest checkpoint if it has one."""
        _refuse_other_package(*arguments, *options.values())
        if _starting.is_training(self):
            _starting.refuse_unsupported(self, self._place)
        try:
            super().fit(*arguments, **options)
        except (Stopped, _CtrlC) as stop:
            # Lightning's launcher kills rank 0 as soon as another rank exits with an error.
            if _starting.is_child_of_rank_zero(self):
                raise SystemExit(0) from None
            if isinstance(stop, _CtrlC):
                raise KeyboardInterrupt from None
            raise

    def _run(self, model: Any, ckpt_path: Any = None, **options: Any) -> Any:
        if self.state.fn != "fit":
            with _evaluation.in_run(self, self._place.entered()):
                return super()._run(model, ckpt_path, **options)
        if not _starting.is_training(self):
            return super()._run(model, ckpt_path, **options)
        is_inside, fit = self._place.entered(), None
        try:
            with ExitStack() as stack:
                self.run, fit = _starting.begin(self, model, self._place, stack)
                self._fit = fit
                stack.callback(setattr, self, "_fit", None)
                stack.enter_context(_evaluation.in_run(self, self.run))
                super()._run(model, fit.path_to_load(ckpt_path), **options)
        except KeyboardInterrupt:
            raise _CtrlC from None
        except Stopped:
            if (
                fit
                and fit.is_to_be_requeued()
                and self.is_global_zero
                and (job := provenance.job_id())
            ):
                notice(f"requeueing job {job}")
                slurm.requeue(job)
            raise
        if not is_inside:
            self._place.note_fitted(self.run, model, fit.has_trained)
        return None

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """Writes a `.ckpt` file, as in Lightning. During `fit`, the run takes a checkpoint too."""
        with self._fit.writing_file() if self._fit else ExitStack():
            super().save_checkpoint(*arguments, **options)


class Trainer(RunMixin, _lightning.Trainer):  # type: ignore[misc]
    """`lightning.Trainer`, whose `fit` saves on a signal and resumes exactly."""

"""What projects built on Lightning usually do around their Trainer."""

import csv
import signal
import sys
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger

from runmgr import ConfigError, Run
from runmgr.integrations.lightning import Trainer
from tests.integrations import lit
from tests.support import cli, in_child, write


def as_python(script, *arguments):
    import runpy

    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("version", [None, 0])
@pytest.mark.parametrize(("how", "code"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_the_table_of_a_csv_logger_is_lightnings_own_after_a_resume(version, how, code):
    def fit(folder, at=None, **options):
        ticks = iter(range(99))
        logger = CSVLogger(folder, "table", version, flush_logs_every_n_steps=1)

        def tick():
            if next(ticks) == at:
                signal.raise_signal(how)

        lit.fit(folder, tick, logger=logger, max_epochs=3, **options)

    def rows(folder):
        newest = max(Path(folder).glob("table/*/metrics.csv"))
        return list(csv.DictReader(newest.read_text().splitlines()))

    in_child(fit, "theirs", kind=L.Trainer)
    in_child(fit, "run", at=14, code=code)
    in_child(fit, "run")
    assert rows("run") == rows("theirs") != []


def test_a_folder_in_hydras_dated_output_is_not_the_runs():
    write("conf/config.yaml", "folder: ${hydra:runtime.output_dir}")
    text = """
    import os, signal, hydra
    from tests.integrations import lit

    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(cfg):
        lit.fit(cfg.folder, lambda: "STOP" in os.environ and signal.raise_signal(signal.SIGTERM))

    main()
    """
    script = write("train.py", text).absolute()
    in_child(as_python, script, env={"STOP": ""}, code=75)
    assert "resuming at step 1" in in_child(as_python, script).err
    assert Run("runs/train").step == 10


def test_the_cli_tests_the_best_checkpoint_of_its_fit_in_a_new_process():
    text = """
    from lightning.pytorch.cli import LightningCLI
    from runmgr.integrations.lightning import Trainer
    from tests.integrations import lit

    best = lit.ModelCheckpoint(monitor="val_loss")
    defaults = {"logger": False, "callbacks": [best], "max_epochs": 2, **lit.QUIET}
    cli = LightningCLI(lit.Net, lit.Data, trainer_class=Trainer, trainer_defaults=defaults,
                       save_config_callback=None, seed_everything_default=1)
    print("loaded", cli.trainer.ckpt_path)
    """
    script = write("train.py", text).absolute()
    in_child(as_python, script, "fit", "--model.lr=0.1")
    said = in_child(as_python, script, "test", "--model.lr=0.1", "--ckpt_path", "best").out
    (run,) = Path("runs").iterdir()
    assert f"loaded {Run(run).best('val_loss').path}" in said


def test_a_script_on_fabric_resumes_with_its_wrapped_optimizer():
    text = """
    import os, signal, torch
    from lightning import Fabric

    fabric, model = Fabric(accelerator="cpu"), torch.nn.Linear(2, 1)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for step in range(6):
        fabric.backward(model(torch.randn(2)).square().sum())
        optimizer.step()
        if step == int(os.environ.get("STOP", -1)):
            signal.raise_signal(signal.SIGTERM)
    print(model.weight.tolist())
    """
    write("train.py", text)
    cli("launch", "train.py", env={"STOP": "2"}, code=75)
    plain = in_child(lambda: (L.seed_everything(0), as_python("train.py"))).out
    assert plain and plain in cli("launch", "train.py").out


@pytest.mark.parametrize("version", ["2.4.0", "3.0.0rc1"])
def test_a_version_that_cannot_be_driven_is_refused(monkeypatch, version):
    monkeypatch.setattr(L.pytorch, "__version__", version)
    with pytest.raises(ConfigError, match=f"lightning {version}.*lightning>=2.5,<3"):
        Trainer()

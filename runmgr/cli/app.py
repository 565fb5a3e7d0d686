"""The application, and the arguments that its commands share."""

from pathlib import Path
from typing import Annotated

import typer

from runmgr.config import experiment
from runmgr.store.paths import all_runs

app = typer.Typer(
    help="Stop a PyTorch run anywhere; the same command finishes it with bit-identical weights.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _experiments(incomplete: str) -> list[str]:
    return [name for name in experiment.available() if name.startswith(incomplete)]


def complete_runs(incomplete: str) -> list[str]:
    return [name for name in all_runs(None) if name.startswith(incomplete)]


_EXPERIMENT = typer.Argument(
    metavar="NAME",
    help="An experiment in ./experiments, a YAML file, or a script (FILE.py).",
    autocompletion=_experiments,
)

Experiment = Annotated[str, _EXPERIMENT]
AnyExperiment = Annotated[str | None, _EXPERIMENT]
RunName = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run's name, or its path.", autocompletion=complete_runs),
]
CheckpointName = Annotated[
    str,
    typer.Argument(
        metavar="CKPT", help="RUN, RUN@best, RUN@STEP or a path.", autocompletion=complete_runs
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="+KEY=VALUE adds a key. For a script: runmgr.KEY=VALUE, then -- and its arguments.",
    ),
]
Root = Annotated[
    Path | None, typer.Option(help="The folder of runs, in place of $RUNMGR_ROOT or ./runs.")
]
Name = Annotated[str | None, typer.Option(help="The run's name.")]
NewName = Annotated[str, typer.Option(help="The new run's name.")]
Sweep = Annotated[
    list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each combination.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="Only the runs with this value. Also KEY=A,B and != < <= > >=."
    ),
]
MeanOver = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="Average the runs that differ only in this, such as seed."),
]
Nproc = Annotated[int, typer.Option(min=1, help="Ranks to start on this machine.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only print what would be done.")]
Module = Annotated[str | None, typer.Option(help="Which module, if not `model`.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="A .safetensors, .pt or .ckpt file, or a folder.")
]
Again = Annotated[
    bool, typer.Option("--again", help="Train from the start, as NAME.2. The old run stays.")
]
Keep = Annotated[
    bool, typer.Option("--keep", help="In a sweep, leave the runs that finished with other code.")
]

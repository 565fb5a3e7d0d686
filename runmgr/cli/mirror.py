"""Commands for mirrors."""

from typing import Annotated

import typer

from runmgr.cli.app import Name, Root, app
from runmgr.messages import printable
from runmgr.store.paths import shown


@app.command(rich_help_panel="Mirror")
def pull(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A run in a mirror, such as s3://BUCKET/PATH/NAME.")
    ],
    name: Name = None,
    root: Root = None,
) -> None:
    """Copy a mirrored run onto this disk, or bring the copy up to date."""
    from runmgr.commands.pull import pull

    run = pull(url, name=name, root=root)
    print(printable(f"{shown(run.path)} is at step {run.step}."))

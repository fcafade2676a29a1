"""This module is the entry point, and lists the commands."""

import gc
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import nvs
from nvs_cli.commands.demo import demo
from nvs_cli.commands.eval import eval
from nvs_cli.commands.export_map import export_map
from nvs_cli.commands.export_mesh import export_mesh
from nvs_cli.commands.export_points import export_points
from nvs_cli.commands.export_splats import export_splats
from nvs_cli.commands.info import info
from nvs_cli.commands.methods import methods
from nvs_cli.commands.pretrain import pretrain
from nvs_cli.commands.process import process
from nvs_cli.commands.render import render
from nvs_cli.commands.run import run
from nvs_cli.commands.scale import scale
from nvs_cli.commands.train import train
from nvs_cli.commands.view import view
from nvs_cli.streams import unbreakable_streams
from nvs_cli.text import printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error, whose class typer does not export, repeats surplus arguments: file names, after a wildcard.
            if hasattr(error, "message"):
                error.message = printable(str(error.message))
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS = (
    process,
    train,
    view,
    render,
    scale,
    export_mesh,
    export_splats,
    export_points,
    export_map,
    eval,
    info,
    methods,
    pretrain,
    run,
    demo,
)
for command in _COMMANDS:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"nvs {nvs.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Photos to camera poses, a radiance field, novel views and a mesh, with or without a GPU.

    \b
      nvs process PHOTOS
      nvs train
      nvs render --path orbit
      nvs export-mesh

    With no photos at hand, try `nvs demo`.
    """


def main() -> None:
    # Importing torch and Numba makes half a million lasting objects, and searching those again takes a quarter second.
    gc.set_threshold(700, 1000)
    with unbreakable_streams():
        app(prog_name="nvs")

"""The command line: a thin layer over the library."""

import atexit
import gc
import sys

import typer

import patchsweep as ps
from patchsweep.cli import tables
from patchsweep.cli.applying import evaluate, export, features, predict
from patchsweep.cli.feeding import inspect, pack
from patchsweep.cli.training import convert, demo, pretrain, train

app = typer.Typer(
    help="Train on patches, sweep every pixel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, train, predict, evaluate, features, convert, export, pack, pretrain, inspect):
    app.command()(command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may be in any script
    atexit.register(gc.freeze)  # the last collection would only delay the exit
    try:
        app(prog_name="patchsweep")
    except (ps.Error, OSError) as error:
        tables.complain(error)
        sys.exit(1)
    except MemoryError as error:
        tables.complain(f"out of memory: {error}")
        sys.exit(1)

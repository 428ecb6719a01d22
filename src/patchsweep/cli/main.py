"""The command line: a thin layer over the library."""

import atexit
import contextlib
import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import typer

import patchsweep as ps
from patchsweep.cli import tables
from patchsweep.cli.applying import evaluate, export, features, predict
from patchsweep.cli.feeding import inspect, pack
from patchsweep.cli.training import convert, demo, pretrain, train
from patchsweep.errors import Notice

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


@contextlib.contextmanager
def _only_own_notices() -> Iterator[None]:
    """Print each of patchsweep's notices once, as a line. Other libraries' warnings and logs show only with -W."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, Notice):
            tables.notes.add(str(message))
        elif sys.warnoptions:
            show_other(message, category, *place)

    tables.notes.start()
    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = show  # type: ignore[assignment]
        logging.disable(logging.NOTSET if sys.warnoptions else logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may be in any script
    atexit.register(gc.freeze)  # the last collection would only delay the exit
    try:
        with _only_own_notices():
            app(prog_name="patchsweep")
    except (ps.Error, OSError) as error:
        tables.complain(error)
        sys.exit(1)
    except MemoryError as error:
        tables.complain(f"out of memory: {error}")
        sys.exit(1)
    finally:
        tables.notes.release()

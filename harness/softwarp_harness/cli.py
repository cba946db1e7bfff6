"""Defines the `softwarp` command. Each module in `commands` provides the subcommand of the same name."""

import pkgutil
from importlib import import_module

from softwarp_harness import commands
from softwarp_harness.common.children import exit_on_interrupt, raise_on_termination

with exit_on_interrupt():  # the imports take about a second, and Typer handles Ctrl-C only after them
    import typer

    app = typer.Typer(
        help="Validate and time softwarp's kernels, and your own.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))


@app.callback()
def _install_signal_handlers(context: typer.Context) -> None:
    context.with_resource(raise_on_termination())

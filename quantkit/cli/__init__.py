"""The `quantkit` command. Each command imports torch only once it runs, so that help is instant."""

import os
import sys

import typer

from quantkit.cli import bench, generate, inspect, perplexity, quantize
from quantkit.errors import QuantKitError

app = typer.Typer(
    help="Quantise Hugging Face models, and measure and run the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (quantize.quantize, generate.generate, inspect.inspect, perplexity.perplexity, bench.bench):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="quantkit")
    except (QuantKitError, OSError) as error:
        sys.exit(f"error: {error}")

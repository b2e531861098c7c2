"""The `quantkit` command. Each command imports torch only once it runs, so that help is instant."""

import os
import sys

import typer

from quantkit.cli import bench, compare, export, generate, import_, inspect, perplexity, quantize, roofline, serve
from quantkit.errors import QuantKitError

app = typer.Typer(
    help="Quantise Hugging Face models, and measure and run the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(quantize.quantize)
app.command()(generate.generate)
app.command()(inspect.inspect)
app.command()(perplexity.perplexity)
app.command()(bench.bench)
app.command()(compare.compare)
app.command()(roofline.roofline)
app.command()(export.export)
app.command("import")(import_.import_)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve.serve)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="quantkit")
    except (QuantKitError, OSError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not to be imported here
            raise
        sys.exit("error: the GPU ran out of memory; free some, ask for fewer tokens, or pass --device cpu")

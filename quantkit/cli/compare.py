import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from quantkit.cli import common
from quantkit.errors import QuantKitError

if TYPE_CHECKING:
    from quantkit.recipe import Recipe


def compare(
    model: common.Model,
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # lets --formats take several words
    formats: Annotated[
        list[str] | None, Option(help="Formats or recipe files.", show_default="lut3 int4 mxfp4 nvfp4 nf4")
    ] = None,
    method: Annotated[str | None, Option(help="As for quantize, and the same for each format.")] = None,
    effort: Annotated[str | None, Option(help="fast, default or best.")] = None,
    calibration: Annotated[str | None, Option(help="Text to calibrate on: a file or a data set's name.")] = None,
    calibration_tokens: Annotated[int | None, Option(help="How many tokens to calibrate on.")] = None,
    data: common.Data = "wikitext2",
    context: common.Context = 1024,
    windows: common.Windows = 16,
    plot: Annotated[Path | None, Option(help="Draw KL against bits, to a .png, .svg or .pdf file.")] = None,
    output: Annotated[Path | None, Option(help="Keep the checkpoints in this folder.")] = None,
    json: common.Json = False,
    device: common.Device = None,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Quantise a model in several formats, and list each one's size, quality and, on a GPU, speed."""
    from quantkit.evaluate import plots

    options = {"method": method, "effort": effort, "calibration": calibration, "calibration_tokens": calibration_tokens}
    words = common.split_words(formats, more) or ["lut3", "int4", "mxfp4", "nvfp4", "nf4"]
    recipes = _recipes(words, {key: value for key, value in options.items() if value is not None})
    if plot:
        plots.check_path(plot)

    from quantkit.checkpoint.hub import name_of
    from quantkit.checkpoint.summary import size
    from quantkit.compare import compare

    results = []
    with common.progress_bar() as bar:
        task = bar.add_task("", total=len(recipes) + 1)
        settings: dict[str, Any] = {"keep": output, "device": device, "trust_remote_code": trust_remote_code}
        for result in compare(
            model, recipes, data, context, windows, **settings, status=lambda text: bar.update(task, description=text)
        ):
            results.append(result)
            bar.advance(task)
            print(f"{result.name}: perplexity {result.perplexity:.2f}, KL {result.kl:.4f}", file=sys.stderr)

    if json:
        common.print_json({"results": [asdict(result) for result in results]})
    else:
        rows = [["Format", "Bits", "Size", "Perplexity", "KL", "Tokens/s"]]
        for r in results:
            speed = [f"{r.tokens_per_second:,.0f}"] if r.tokens_per_second else []
            rows.append([r.name, f"{r.bits:.3f}", size(r.bytes), f"{r.perplexity:.2f}", f"{r.kl:.4f}", *speed])
        common.print_table([row[: len(rows[1])] for row in rows])
    if plot:
        plots.quality(plot, name_of(model), {result.name: (result.bits, result.kl) for result in results[1:]})


def _recipes(words: list[str], options: dict[str, Any]) -> dict[str, "Recipe"]:
    from quantkit.recipe import Recipe

    recipes = {}
    for word in words:
        is_file = bool(Path(word).suffix)
        if (name := Path(word).stem if is_file else word.lower()) in recipes:
            raise QuantKitError(f"--formats names {name} twice")
        recipes[name] = (
            Recipe.from_file(Path(word), **options) if is_file else Recipe.from_dict({"format": word} | options)
        )
    return recipes

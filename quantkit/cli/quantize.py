import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from quantkit.cli.common import FORMAT_NAMES, Device, Model, TrustRemoteCode, print_rows, progress_bar

if TYPE_CHECKING:
    from quantkit.pipeline import Progress


def quantize(
    model: Model,
    format: Annotated[str | None, Option(help=FORMAT_NAMES, show_default="lut3")] = None,
    output: Annotated[Path | None, Option(help="The folder to write.", show_default="./<model>-<format>")] = None,
    method: Annotated[str | None, Option(help="auto, gptq, awq, or rtn for no data.", show_default="auto")] = None,
    effort: Annotated[str | None, Option(help="fast, default or best.", show_default="default")] = None,
    group_size: Annotated[int | None, Option(help="Weights that share a scale.", show_default="128 for int4")] = None,
    zero_point: Annotated[bool, Option("--zero-point", help="Give each group of integers its own zero.")] = False,
    activations: Annotated[str | None, Option(help="Round each layer's inputs: int8, fp8, mxfp8 or none.")] = None,
    calibration: Annotated[str | None, Option(help="Text to calibrate on: a file or a data set's name.")] = None,
    calibration_tokens: Annotated[int | None, Option(help="How many tokens to calibrate on.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these layers dense. Repeatable.")] = None,
    head: Annotated[str | None, Option(metavar="FORMAT", help="Quantise the output head too.")] = None,
    embeddings: Annotated[str | None, Option(metavar="FORMAT", help="Quantise the token embeddings too.")] = None,
    bits: Annotated[float | None, Option(help="Mix in int4 and int8 where they help most, up to this average.")] = None,
    seed: Annotated[int | None, Option(help="For all that is random in calibration.", show_default="0")] = None,
    config: Annotated[Path | None, Option(help="A recipe in YAML or JSON. Options given here override it.")] = None,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output or unfinished run.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a quantised copy of a model. If it is interrupted, the same command resumes."""
    from quantkit.recipe import Recipe

    options: dict[str, Any] = {
        "format": format,
        "method": method,
        "effort": effort,
        "group_size": group_size,
        "zero_point": zero_point or None,
        "activations": activations,
        "calibration": calibration,
        "calibration_tokens": calibration_tokens,
        "skip": skip,
        "head": head,
        "embeddings": embeddings,
        "bits": bits,
        "seed": seed,
    }
    given = {key: value for key, value in options.items() if value is not None}
    recipe = Recipe.from_file(config, **given) if config else Recipe.from_dict(given)

    from quantkit import pipeline

    with _Display() as display:
        summary = pipeline.quantize(
            model,
            recipe,
            output,
            device=device,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
            progress=display.show,
        )
    if display.speaks:
        print_rows([("Wrote", str(summary.output)), *summary.rows()])
        print(f"\n{summary.usage(str(summary.output))}")


class _Display:
    """A bar on a terminal, and a line for each step in a log. Of several ranks, only the first speaks."""

    def __init__(self) -> None:
        self.speaks = os.environ.get("RANK", "0") == "0"
        self.bar = progress_bar()
        self.task = self.bar.add_task("", total=None)

    def __enter__(self) -> "_Display":
        return self

    def __exit__(self, *error: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def show(self, progress: "Progress") -> None:
        if not self.speaks:
            return
        text = progress.text + ("" if progress.error is None else f" (last relative error {progress.error:.3g})")
        self.bar.update(self.task, completed=progress.done, total=progress.total, description=text)
        self.bar.start()  # not before now, or it would fight with the download's own bars
        if self.bar.disable:
            left = f", {seconds:.0f} s left" if (seconds := self.bar.tasks[0].time_remaining) else ""
            print(f"[{progress.done}/{progress.total}] {text}{left}", file=sys.stderr)

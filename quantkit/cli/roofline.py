import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quantkit.cli import common
from quantkit.errors import QuantKitError

MAX_TOKENS, MAX_SIDE = 2**20, 2**24


def roofline(
    target: Annotated[
        str, Argument(metavar="SHAPE|MODEL", help="Outputs by inputs, as in 4096x14336, or a model's folder or name.")
    ],
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # lets --formats take several words
    card: Annotated[str | None, Option(help="A100, H100 or H200.", show_default="the GPU that is present")] = None,
    formats: Annotated[
        list[str] | None, Option(help="bf16, or any format.", show_default="bf16 int8 w8a8 int4 lut3")
    ] = None,
    group_size: Annotated[int | None, Option(help="For int4.", show_default="128")] = None,
    tokens: Annotated[str, Option(help="Batch sizes, with commas between.")] = "1,16,64,256,1024",
    measure: Annotated[bool, Option("--measure", help="Time the kernels too, on the GPU that is present.")] = False,
    plot: Annotated[Path | None, Option(help="Draw time against tokens, to a .png, .svg or .pdf file.")] = None,
    json: common.Json = False,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Predict the matmuls' time from a card's bandwidth and peak arithmetic, for each format and batch size."""
    import torch

    from quantkit.checkpoint.summary import size
    from quantkit.evaluate import plots
    from quantkit.evaluate.roofline import Card, Matmul, Roofline, matmuls_of

    batches = _batches(tokens)
    if plot:
        plots.check_path(plot)
    if measure and not torch.cuda.is_available():
        raise QuantKitError("--measure needs a GPU")
    chosen, shape = Card.named(card) if card else Card.present(), _shape(target)
    layers = [Matmul(shape)] if shape else matmuls_of(target, trust_remote_code)
    names = common.split_words(formats, more) or ["bf16", "int8", "w8a8", "int4", "lut3"]
    lines = {name.lower(): Roofline.of(layers, name, chosen, group_size) for name in names}
    measured = {name: line.measure(batches) for name, line in lines.items()} if measure else {}

    title = f"{target} on {chosen.name}" + (f", measured on {torch.cuda.get_device_name()}" if measure and card else "")
    if json:
        entries: dict[str, Any] = {
            name: {"bytes": line.nbytes, "compute_bound_from": line.turning_point, "measured_us": measured.get(name)}
            | {"predicted_us": {batch: line.predict(batch) for batch in batches}}
            for name, line in lines.items()
        }
        common.print_json({"card": chosen.name, "layers": len(layers), "formats": entries})
    else:
        print(f"{title} ({chosen.bandwidth:,.0f} GB/s, {chosen.peaks[None]:,.0f} TFLOP/s in 16 bits)")
        print(f"Microseconds, predicted{' / measured' * measure}\n")
        rows = [["Format", "Weights", *(f"{b} token{'s' * (b > 1)}" for b in batches), "Compute-bound from"]]
        for name, line in lines.items():
            times = [[line.predict(batch), *([measured[name][batch]] if measure else [])] for batch in batches]
            cells = [" / ".join(f"{time:,.{int(time < 100)}f}" for time in pair) for pair in times]
            rows.append([name, size(line.nbytes), *cells, f"{line.turning_point:.0f} tokens"])
        common.print_table(rows)
    if plot:
        steps = sorted({*batches, *(round(batches[-1] ** (step / 96)) for step in range(96))})
        plots.roofline(
            plot, title, {name: {b: line.predict(b) for b in steps} for name, line in lines.items()}, measured
        )


def _batches(text: str) -> list[int]:
    words = common.split_words([text])
    if not words or not all(re.fullmatch("[0-9]{1,9}", word) and 0 < int(word) <= MAX_TOKENS for word in words):
        raise QuantKitError(f"--tokens takes whole numbers from 1 to {MAX_TOKENS:,}, such as 1,16,64")
    return sorted({int(word) for word in words})


def _shape(target: str) -> tuple[int, int] | None:
    if not (sides := re.fullmatch(r"\s*([0-9]{1,99})\s*[xX,]\s*([0-9]{1,99})\s*", target)):
        return None
    if not all(0 < int(side) <= MAX_SIDE for side in sides.groups()):
        raise QuantKitError(f"a layer's sides must be from 1 to {MAX_SIDE:,}")
    return int(sides[1]), int(sides[2])

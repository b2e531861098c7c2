"""The options and the ways of printing that several commands share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Argument, Option

FORMAT_NAMES = "lut3, int4, int8, w8a8, fp8, mxfp8, mxfp4, nvfp4 or nf4."

Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder, or its name on the Hugging Face hub.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="a GPU if there is one")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16.", show_default="float32 on a CPU, 16 bits on a GPU")
]
Data = Annotated[str, Option(help="Text to score: a file or a data set's name.")]
Context = Annotated[int, Option(min=2, max=2**20, help="Tokens in a window.")]
Windows = Annotated[int, Option(min=1, help="How many windows to score, from the start of the text.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]


def split_words(*lists: list[str] | None) -> list[str]:
    """What was given to an option once or several times, or with commas."""
    return [word.strip() for given in lists for text in given or () for word in text.split(",") if word.strip()]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column holds names, and the others figures."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{label:<{width}}  {text}")


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=2))


def progress_bar() -> Progress:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    return Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    )

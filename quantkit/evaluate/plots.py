"""The figures of `quantkit compare` and `quantkit roofline`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.errors import QuantKitError

SUFFIXES = (".png", ".svg", ".pdf")

Curve = Mapping[int, float]  # microseconds by tokens


def check_path(path: Path) -> None:
    """Before the work, not after it."""
    if path.suffix.lower() not in SUFFIXES:
        raise QuantKitError(f"a plot's name must end in one of {', '.join(SUFFIXES)}, unlike {path}")
    if not path.parent.is_dir() or path.is_dir():
        raise QuantKitError(f"cannot write {path}: name a file in a folder that exists")


def quality(path: Path, title: str, points: Mapping[str, tuple[float, float]]) -> None:
    """`points` are bits a weight and KL, by name."""
    with _axes(path, title, "bits a weight", "KL from the original (nats a token)") as axes:
        for name, point in points.items():
            axes.scatter(*point, zorder=3, label=name)
        axes.figure.legend(loc="outside right upper")


def roofline(path: Path, title: str, predicted: Mapping[str, Curve], measured: Mapping[str, Curve]) -> None:
    key = "lines: predicted" + (", dots: measured" if measured else "")
    with _axes(path, title, "tokens", "microseconds") as axes:
        for name, curve in predicted.items():
            (line,) = axes.plot(list(curve), list(curve.values()), label=name)
            dots = measured.get(name, {})
            axes.scatter(list(dots), list(dots.values()), color=line.get_color(), s=18, zorder=3)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(title=key)


@contextmanager
def _axes(path: Path, title: str, x: str, y: str) -> Iterator[Any]:
    from matplotlib.figure import Figure  # it takes a while, and most runs draw nothing

    figure = Figure((6.4, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y, yscale="log")
    axes.set_title(title, parse_math=False)
    axes.grid(which="both", alpha=0.25)
    yield axes
    figure.savefig(path)

"""Checkpoints that travel: to and from other tools' layouts, without rounding a weight again."""

from quantkit.exchange.exporter import export
from quantkit.exchange.importer import import_checkpoint

__all__ = ["export", "import_checkpoint"]

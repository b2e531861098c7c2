"""What a run made, told on the terminal and in the model card."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from quantkit.checkpoint.manifest import Manifest
from quantkit.checkpoint.writer import CARD, SOURCE_CARD

INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")  # from the source's card


@dataclass(frozen=True, kw_only=True)
class Summary:
    source: str  # a hub name, or a folder's last part
    output: Path
    loader: str  # the transformers class that loads it
    manifest: Manifest
    dense: dict[str, str]  # the reason, by layer
    bytes_before: int
    bytes_after: int
    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def rows(self) -> list[tuple[str, str]]:
        formats = Counter(layer.format.name for layer in self.manifest.layers.values())
        counts = ", ".join(f"{count} in {name}" for name, count in formats.most_common())
        by_reason = defaultdict(list)
        for name, reason in self.dense.items():
            by_reason[reason].append(name)
        return [
            ("Layers", f"{counts}, at {self.manifest.bits:.3f} bits a weight"),
            ("Size", f"{size(self.bytes_before)} -> {size(self.bytes_after)}"),
            *(("Dense", f"{abridge(names)} ({reason})") for reason, names in by_reason.items()),
            *((label, f"{value:.4g}") for label, value in self.figures.items()),
            *(("Note", note) for note in self.notes),
        ]

    def usage(self, path: str) -> str:
        return f"import quantkit, transformers\nmodel = transformers.{self.loader}.from_pretrained({path!r})"

    def card(self, source_folder: Path) -> str:
        """The output's README.md."""
        metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["quantkit"]}
        if "/" in self.source:
            metadata |= {"base_model": self.source, "base_model_relation": "quantized"}
        metadata |= {key: value for key, value in _metadata(source_folder / CARD).items() if key in INHERITED}
        original = f"The original's card is [{SOURCE_CARD}]({SOURCE_CARD})." if (source_folder / CARD).exists() else ""
        sections = [
            f"---\n{yaml.safe_dump(metadata)}---",
            f"# {_escape(self.source)}, quantised with quantkit",
            "\n".join(f"- {_escape(label)}: {_escape(text)}" for label, text in self.rows()),
            _fence("python", self.usage(self.output.name)),
            "## Recipe",
            _fence("yaml", yaml.safe_dump(self.manifest.recipe, sort_keys=False).strip()),
            original,
        ]
        return "\n\n".join(filter(None, sections)) + "\n"


def exported_card(source_folder: Path, name: str, layout: str, recipe: dict[str, Any]) -> str:
    """The README.md of a checkpoint that was exported from `source_folder`."""
    kept = (*INHERITED, "library_name", "base_model", "base_model_relation")
    metadata = {key: value for key, value in _metadata(source_folder / CARD).items() if key in kept}
    sections = [
        f"---\n{yaml.safe_dump({'tags': [layout]} | metadata)}---",
        f"# {_escape(name)}, exported as {layout}",
        "quantkit quantised this model with the recipe below. Loading it needs no quantkit.",
        _fence("yaml", yaml.safe_dump(recipe, sort_keys=False).strip()),
    ]
    return "\n\n".join(sections) + "\n"


def size(nbytes: float) -> str:
    unit, name = next((u, name) for u, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if max(nbytes, 1) >= u)
    return f"{nbytes / unit:.1f} {name}"


def abridge(names: Iterable[str], most: int = 3) -> str:
    """Layer names, with those that differ only in their numbers folded into one glob."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    shown = [members[0] if len(members) == 1 else f"{glob} x{len(members)}" for glob, members in groups.items()]
    hidden = sum(len(members) for members in list(groups.values())[most:])
    return ", ".join(shown[:most]) + (f" and {hidden} more" if hidden else "")


def _metadata(card: Path) -> dict[str, Any]:
    try:
        return metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):  # a missing or malformed card is no reason to lose a run
        return {}


def _escape(text: str) -> str:
    """Keep names as text in Markdown."""
    return re.sub(r"[\\`*\[\]<&#|~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _fence(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"

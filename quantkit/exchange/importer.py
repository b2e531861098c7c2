"""Write another tool's quantised checkpoint as one of quantkit's, a block at a time."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from quantkit.checkpoint.hub import locate, name_of
from quantkit.checkpoint.manifest import MARKER, METHOD, Manifest, Packed
from quantkit.checkpoint.shards import CONFIG, Shards, read_json, weight_files, with_dtype
from quantkit.checkpoint.summary import Summary
from quantkit.checkpoint.writer import Writer, check_output
from quantkit.errors import QuantKitError, blame
from quantkit.exchange import compressed
from quantkit.exchange.foreign import Foreign
from quantkit.exchange.gptq import Awq, Gptq
from quantkit.exchange.matrices import TRACER_WIDTH, Matrix, assemble, tracer
from quantkit.formats.base import meta
from quantkit.hf import auto
from quantkit.hf.layers import Experts, Layer, Table, find_layers
from quantkit.hf.quantizer import open_checkpoint
from quantkit.hf.structure import REST, by_part, find_blocks
from quantkit.hf.weights import Weights

READERS: dict[str, type[Foreign]] = {"gptq": Gptq, "awq": Awq, compressed.METHOD: compressed.CompressedTensors}
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # where early releases kept their settings
CACHE_SCALES = re.compile(r"\.[qkv]_(scale|zero_point)$")
MALFORMED = (KeyError, IndexError, TypeError, AttributeError, RuntimeError, ZeroDivisionError, re.error, QuantKitError)


def import_checkpoint(
    model: str | Path, output: str | Path | None = None, *, overwrite: bool = False, trust_remote_code: bool = False
) -> Summary:
    """Convert a GPTQ, AWQ or compressed-tensors checkpoint. Its codes, scales and zeros are kept."""
    output = Path(output or f"{name_of(model)}-{METHOD}").expanduser()
    check_output(output, overwrite, folder := locate(model, weights=False))
    config = read_json(folder / CONFIG)
    method, reader = _choose_reader(folder, config)
    settings = auto.read_config(folder, trust_remote_code)
    skeleton = auto.skeleton(folder, settings, torch.float32, trust_remote_code)
    source = _Source(skeleton, reader, weight_files(locate(model)))

    parts = by_part(source.weights.headers, find_blocks(skeleton))
    with Writer(output, folder, {}, overwrite) as writer:
        for index, (part, keys) in enumerate(parts.items()):
            rest = source.extras() | {MARKER: torch.empty(0)} if part == REST else {}
            writer.write_shard(index, len(parts), source.convert(keys) | rest)
        files = [writer.shard(index, len(parts)) for index in range(len(parts))]
        packed = {name: source.packed[name] for name in source.layers if name in source.packed}
        manifest = Manifest(packed, {"imported_from": method})
        open_checkpoint(copy.deepcopy(skeleton), manifest, files)
        summary = Summary(
            source=name_of(model) if Path(model).exists() else str(model),
            output=output,
            loader=auto.auto_class_name(skeleton),
            manifest=manifest,
            dense={name: "as in the source" for name in source.layers if name not in packed},
            bytes_before=source.files.nbytes,
            bytes_after=Shards(files).nbytes,
            notes=sorted(reader.notes),
        )
        writer.copy_companions(folder, without=SIDE_FILES)
        if method == compressed.METHOD:  # an export may have had to name another type than its tensors have
            config = with_dtype(config, source.dtype)
        writer.publish(files, config | {"quantization_config": manifest.to_dict()}, summary.card(folder))
    return summary


def _choose_reader(folder: Path, config: dict[str, Any]) -> tuple[str, Foreign]:
    """Takes the tool's settings out of `config`."""
    stored = config.pop("quantization_config", None) or config.pop("compression_config", None) or {}
    with blame(f"{CONFIG}'s quantization_config", *MALFORMED):
        for name, method in SIDE_FILES.items():
            if (folder / name).is_file():
                stored = {"quant_method": method} | read_json(folder / name) | stored
        method = str(stored.get("quant_method")).lower()
    if method not in READERS:
        found = f"was quantised by {method}" if stored else "is not quantised (`quantkit quantize` does that)"
        raise QuantKitError(f"this model {found}; what can be imported is {', '.join(READERS)}")
    with blame(CONFIG, *MALFORMED):
        return method, READERS[method](stored)


class _Traced(Shards):
    """The files as if they were dense, with a tracer for each quantised layer's weight."""

    def __init__(self, files: Shards, reader: Foreign) -> None:
        self.stored, self.leaves = files, defaultdict[str, list[str]](list)
        for key in files.headers:
            name, _, leaf = key.rpartition(".")
            if f"{name}.{reader.marker}" in files.headers and leaf != "bias":
                self.leaves[name].append(leaf)
        self.names, self.tracers = list(self.leaves), {}
        for index, (name, leaves) in enumerate(self.leaves.items()):
            with blame(f"{name} is incomplete", *MALFORMED):
                rows = reader.rows({leaf: files.headers[f"{name}.{leaf}"] for leaf in leaves})
            self.tracers[f"{name}.weight"] = index, rows
        packed = {f"{name}.{leaf}" for name, leaves in self.leaves.items() for leaf in leaves}
        self.headers = {key: header for key, header in files.headers.items() if key not in packed}
        self.headers |= {key: meta(torch.int64, rows, TRACER_WIDTH) for key, (_, rows) in self.tracers.items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = set(keys)
        tracers = {key: tracer(*self.tracers[key]) for key in keys & self.tracers.keys()}
        return self.stored.read(keys - tracers.keys()) | tracers


class _Source:
    """Another tool's files, read under the model's own names."""

    def __init__(self, model: PreTrainedModel, reader: Foreign, files: list[Path]) -> None:
        self.reader, self.files, self.layers = reader, Shards(files), find_layers(model)
        self.traced = _Traced(self.files, reader)
        self.weights = Weights(model, self.traced)
        self.packed: dict[str, Packed] = {}
        self.by_key = {layer.key: layer for layer in self.layers.values()}
        if not self.traced.tracers:
            raise QuantKitError(f"{CONFIG} says that the model is quantised, but no layer has a {reader.marker}")
        if unknown := self.traced.tracers.keys() & set(self.weights.extras):
            raise QuantKitError(f"{type(model).__name__} has no place for the quantised {min(unknown)}")
        for key, scales in self.files.read(key for key in self.weights.extras if key.endswith(".scales")).items():
            if (scales != 1).any():  # AWQ's, where an MLP has no gate that they could be folded into
                raise QuantKitError(f"{key} scales activations as the model runs, which quantkit's layers do not")
        floats = [header for header in self.traced.headers.values() if header.is_floating_point()]
        self.dtype = max(floats, key=Tensor.numel).dtype if floats else torch.float32

    def convert(self, keys: list[str]) -> dict[str, Tensor]:
        tensors = self.weights.read(keys)
        for key in keys:
            if key.endswith(("weight", "_proj")) and tensors[key].dtype == torch.int64:
                with blame(key):
                    layer = self.by_key.get(key)
                    matrix = self._matrix(layer, tensors.pop(key))
                assert layer is not None
                self.packed[layer.name] = matrix.packed
                stored = {**matrix.tensors, "weight": torch.empty(0, dtype=self.dtype)}
                tensors |= {f"{layer.name}.{leaf}": tensor for leaf, tensor in stored.items()}
        return tensors

    def extras(self) -> dict[str, Tensor]:
        """What the model has no use for is kept, except the zeros that early GPTQ gave every layer as a bias."""
        tensors = self.files.read(key for key in self.weights.extras if not CACHE_SCALES.search(key))
        for name in self.traced.names:
            if (bias := tensors.pop(f"{name}.bias", None)) is not None and bias.any():
                raise QuantKitError(f"{name} has a bias in the files, but none according to {CONFIG}")
        return tensors

    def _matrix(self, layer: Layer | None, traced: Tensor) -> Matrix:
        if layer is None or layer.obstacle not in (None, "outside the language model", "outside the blocks"):
            raise QuantKitError(f"it cannot run quantised here: {layer.obstacle if layer else 'not a linear layer'}")
        matrix = assemble(traced, functools.partial(self._read, "Embedding" if isinstance(layer, Table) else "Linear"))
        if not all(t.float().isfinite().all() for t in matrix.tensors.values() if t.is_floating_point()):
            raise QuantKitError("it holds NaN or infinite values")
        if matrix.packed.shape != layer.shape:
            uneven = isinstance(layer, Experts) and layer.weights.shape[1] % 16
            sizes = f"it is stored as {list(matrix.packed.shape)}, but {CONFIG} makes it {list(layer.shape)}"
            raise QuantKitError("each expert must have a multiple of 16 outputs" if uneven else sizes)
        return matrix

    def _read(self, kind: str, index: int) -> Matrix:
        name = self.traced.names[index]
        stored = self.files.read(f"{name}.{leaf}" for leaf in self.traced.leaves[name])
        try:
            return self.reader.read(name, kind, {key.rpartition(".")[2]: tensor for key, tensor in stored.items()})
        except QuantKitError:
            raise
        except MALFORMED as error:
            raise QuantKitError(f"its tensors or its scheme are malformed ({type(error).__name__}: {error})") from error

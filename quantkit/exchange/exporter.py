"""Write a checkpoint of quantkit's as one that needs no quantkit, a block at a time."""

import functools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from quantkit.checkpoint.hub import locate, name_of
from quantkit.checkpoint.manifest import MARKER, METHOD, Manifest
from quantkit.checkpoint.shards import CONFIG, Shards, read_json, weight_files, with_dtype
from quantkit.checkpoint.summary import exported_card
from quantkit.checkpoint.writer import Writer, check_output
from quantkit.errors import QuantKitError, blame
from quantkit.exchange import compressed
from quantkit.exchange.matrices import Matrix, assemble, tracer
from quantkit.hf import auto
from quantkit.hf.layers import Experts, Table, Transposed, find_layers, twins
from quantkit.hf.load import parse_dtype
from quantkit.hf.quantizer import open_checkpoint
from quantkit.hf.structure import by_part, find_blocks


def export(
    model: str | Path,
    to: str,
    output: str | Path | None = None,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """`to` is "compressed-tensors", which loses nothing, or "dense", for weights of `dtype` (by default bfloat16)."""
    if (to := to.lower()) not in (compressed.METHOD, "dense"):
        raise QuantKitError(f"cannot export to {to!r}; choose from {compressed.METHOD}, dense")
    if dtype and to != "dense":
        raise QuantKitError("--dtype is for --to dense")
    output = Path(output or f"{name_of(model)}-{to}").expanduser()
    check_output(output, overwrite, folder := locate(model, weights=False))
    config = read_json(folder / CONFIG)
    stored = config.pop("quantization_config", None)
    if not isinstance(stored, dict) or stored.get("quant_method") != METHOD:
        raise QuantKitError(
            f"{model} is no checkpoint of quantkit's; `quantkit quantize` or `quantkit import` makes one"
        )

    manifest, shards = Manifest.from_dict(stored), Shards(weight_files(locate(model)))
    skeleton = functools.partial(auto.skeleton, folder, auto.read_config(folder, trust_remote_code), torch.float32)
    open_checkpoint(skeleton(trust_remote_code), manifest, shards.files)
    source = skeleton(trust_remote_code), manifest, shards
    exporter = _Dense(*source, parse_dtype(dtype or "bfloat16")) if to == "dense" else _Compressed(*source)

    parts = [keys for keys in by_part(shards.headers.keys() - {MARKER}, find_blocks(source[0])).values() if keys]
    with Writer(output, folder, {}, overwrite) as writer:
        for index, keys in enumerate(parts):
            writer.write_shard(index, len(parts), exporter.convert(shards.read(keys)))
        writer.copy_companions(folder)
        files = [writer.shard(index, len(parts)) for index in range(len(parts))]
        writer.publish(files, exporter.config(config), exported_card(folder, name_of(model), to, manifest.recipe))
    return output


class _Exporter(ABC):
    """Other engines know a family by the names and layouts of its original files, so those are restored."""

    def __init__(self, model: PreTrainedModel, manifest: Manifest, shards: Shards) -> None:
        self.model, self.manifest, self.shards = model, manifest, shards
        self.layers = find_layers(model)

    @abstractmethod
    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One part's shard."""

    @abstractmethod
    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Once every part is converted."""

    def take_matrices(self, tensors: dict[str, Tensor]) -> dict[str, Matrix]:
        """Leaves the dense tensors."""
        matrices = {}
        for name, packed in self.manifest.layers.items():
            if f"{name}.weight_packed" in tensors:
                matrices[name] = Matrix(packed, {key: tensors.pop(f"{name}.{key}") for key in packed.empty()})
                del tensors[f"{name}.weight"]
        return matrices


class _Dense(_Exporter):
    def __init__(self, model: PreTrainedModel, manifest: Manifest, shards: Shards, dtype: torch.dtype) -> None:
        super().__init__(model, manifest, shards)
        self.dtype, self.previous = dtype, shards.headers[f"{next(iter(manifest.layers))}.weight"].dtype

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        matrices = self.take_matrices(tensors)
        tensors = {key: t.to(self.dtype) if t.dtype == self.previous else t for key, t in tensors.items()}
        for name, matrix in matrices.items():
            tensors[self.layers[name].key] = self.layers[name].as_dense(matrix.dequantize().to(self.dtype))
        original = revert_weight_conversion(self.model, tensors)
        return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in original.items()}

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        return with_dtype(config, self.dtype)


class _Compressed(_Exporter):
    def __init__(self, model: PreTrainedModel, manifest: Manifest, shards: Shards) -> None:
        super().__init__(model, manifest, shards)
        experts = {name: keys for name in self.layers if (keys := self._each_expert(name))}
        self.experts = {key.removesuffix(".weight") for keys in experts.values() for key in keys}
        self.experts_format = compressed.experts_format({name: manifest.layers.get(name) for name in experts})
        tied = {twin.origin for twin in twins(self.layers, manifest.layers)}
        for name, packed in manifest.layers.items():
            with blame(name):
                if isinstance(self.layers[name], Table):
                    advice = f"quantise without {'--head and ' * (name in tied)}--embeddings, or use --to dense"
                    raise QuantKitError(f"transformers loads no packed embeddings from {compressed.METHOD}; {advice}")
                if isinstance(self.layers[name], Transposed):
                    raise QuantKitError(f"{compressed.METHOD} has no Conv1D layers; use --to dense")
                compressed.check_expressible(packed)
        linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        self.formats = {name: packed.format for name, packed in manifest.layers.items() if name in linear}
        self.dense = linear - manifest.layers.keys()

    def _each_expert(self, name: str) -> list[str]:
        """The weights that the family's files cut this layer into, if it is a mixture's and they do."""
        if not isinstance(self.layers[name], Experts):
            return []
        original = revert_weight_conversion(self.model, {name: self.model.get_parameter(name).data})
        return [key for key, tensor in original.items() if tensor.dim() == 2 and key.endswith(".weight")]

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        matrices = self.take_matrices(tensors)
        tables = {layer.key for layer in self.layers.values() if isinstance(layer, Table)}
        out = revert_weight_conversion(self.model, tensors)
        for key, tensor in out.items():
            if tensor.dim() == 2 and key.endswith(".weight") and key not in tables:
                self.dense.add(key.removesuffix(".weight"))

        names, tracers = list(matrices), {}
        for index, name in enumerate(names):
            layer, rows = self.layers[name], tracer(index, matrices[name].packed.shape[0])
            tracers[layer.key] = layer.as_dense(rows) if isinstance(layer, Experts) else rows
        for key, traced in revert_weight_conversion(self.model, tracers).items():
            with blame(key):
                if traced.dim() != 2 or not key.endswith(".weight"):
                    raise QuantKitError(f"{compressed.METHOD} has no 3-D weights; --skip experts, or use --to dense")
                matrix = assemble(traced, lambda index: matrices[names[index]])
                compressed.check_expressible(matrix.packed)
            self.formats[name := key.removesuffix(".weight")] = matrix.packed.format
            out |= {f"{name}.{leaf}": tensor for leaf, tensor in compressed.tensors_of(matrix).items()}
        return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in out.items()}

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        stored = compressed.config_of(self.formats, self.dense, self.experts, self.experts_format)
        config = with_dtype(config, torch.bfloat16) if compressed.needs_bfloat16(stored) else config
        return config | {"quantization_config": stored}

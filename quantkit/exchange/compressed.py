"""compressed-tensors, in both directions. Its layouts are quantkit's own, so only names and the config change."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.manifest import Packed
from quantkit.errors import QuantKitError
from quantkit.exchange.foreign import ROTATES, Foreign, dtype_name, in_groups
from quantkit.exchange.matrices import Matrix
from quantkit.formats import FORMATS, Format, QuantWeight, Shape, lut3
from quantkit.formats.activations import MX_BLOCK
from quantkit.formats.fp8 import Fp8
from quantkit.formats.packing import pack_bits, pad

METHOD = "compressed-tensors"
VERSION = "0.21.0"  # whose schema is written
WORDS = "pack-quantized"  # the one layout that hides the weight's width, and so stores its shape
EXPERT_LAYOUTS = (WORDS, "float-quantized", "mxfp4-pack-quantized")  # those that transformers decodes experts from

USUAL = {"symmetric": True, "dynamic": False}
DEFINING = ("num_bits", "type", "strategy", "group_size", "block_structure", "sub_block_structure", "symmetric")
INPUTS: dict[str, dict[str, Any]] = {
    "int8": {"type": "int", "strategy": "token"},
    "fp8": {"type": "float", "strategy": "token"},
    "mxfp8": {"type": "float", "strategy": "group", "group_size": MX_BLOCK, "scale_dtype": "torch.uint8"},
}


def check_expressible(packed: Packed) -> None:
    format, (n, k) = packed.format, packed.shape
    if packed.permuted:
        raise QuantKitError(f"{METHOD} has no permuted inputs (desc_act); use --to dense")
    if (scheme := format.scheme()) is None:
        raise QuantKitError(f"{METHOD} has no {format.name}; quantise with another --format, or use --to dense")
    rows, columns = scheme[1].get("block_structure") or (1, scheme[1].get("group_size") or 1)
    if n % rows or k % columns or (format.activations == "mxfp8" and k % MX_BLOCK):
        raise QuantKitError(
            f"{METHOD} needs whole tiles, and {format.name}'s {rows} x {columns} do not divide {n} x {k}; "
            "quantise with --skip for this layer, or use --to dense"
        )


def tensors_of(matrix: Matrix) -> dict[str, Tensor]:
    tensors = dict(matrix.tensors)
    if tensors["weight_packed"].dtype in (torch.int8, torch.float8_e4m3fn):  # a weight to an element
        tensors["weight"] = tensors.pop("weight_packed")
    if _scheme(matrix.packed.format)["format"] == WORDS:
        tensors["weight_shape"] = torch.tensor(matrix.packed.shape)
    return tensors


def experts_format(experts: Mapping[str, Packed | None]) -> Format | None:
    """The format whose scheme fits all these experts, of which None are dense.

    transformers decodes every expert by one scheme, from its codes and scales alone. What that does not fit, it
    misreads in silence or fails on, and a dense expert gets through only where the scheme is FP8's.
    """
    packed = {name: layer for name, layer in experts.items() if layer}
    for name, layer in packed.items():
        layout, weights = layer.format.scheme() or (None, {})
        if layout not in EXPERT_LAYOUTS or not weights.get("symmetric", True):
            what = layer.format.name + " with zero points" * (layout in EXPERT_LAYOUTS)
            raise QuantKitError(
                f"{name}: transformers cannot read experts in {what} from {METHOD}; "
                "give them int4 or int8 without zero points, fp8 or mxfp4, or use --to dense"
            )
    # A scale for each row comes first, since it also fits a group that is as wide as the row.
    formats = sorted((layer.format for layer in packed.values()), key=lambda f: bool(_tiling(f)[1]))
    format = formats[0] if formats else Fp8(activations=None)
    kind, group = _tiling(format)
    for name in experts:
        if name in packed:
            fits = _tiling(packed[name].format) in ((kind, group), (kind, group or packed[name].shape[1]))
        else:
            fits = kind == _tiling(Fp8())[0]
        if not fits:
            fault = "differs from other experts" if name in packed else "is dense"
            raise QuantKitError(
                f"{name}: it {fault}, and transformers reads all experts in {METHOD} alike; "
                "give them one format and group size, or use --to dense"
            )
    return format if experts else None


def config_of(
    formats: Mapping[str, Format], dense: Collection[str], experts: Collection[str], lead: Format | None
) -> dict[str, Any]:
    """The collections hold each layer under every name that an engine may know it by. `lead` is `experts_format`."""
    targets: dict[Format, set[str]] = defaultdict(set)
    if lead:  # transformers takes the experts' scheme from the first group that has a pattern with this word
        targets[lead] = {_pattern(name) for name in experts if name in dense}  # `ignore` still comes before it
    for name, format in formats.items():
        targets[format].add(_pattern(name) if name in experts else name)
    groups = [
        {"targets": ["Linear"] if len(targets) == 1 else sorted(names)} | _scheme(f) for f, names in targets.items()
    ]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(dense),
    }


def needs_bfloat16(config: Mapping[str, Any]) -> bool:
    """The library decodes each layout with 8-bit scales to that type, whatever the model's is."""
    return any("scale_dtype" in group["weights"] for group in config["config_groups"].values())


def _pattern(expert: str) -> str:
    """Matches this projection of every expert in its mixture."""
    return "re:" + re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(expert)) + "$"


def _tiling(format: Format) -> tuple[tuple[str, int], int | None]:
    """The kind of code, and the width of a group."""
    weights = _scheme(format)["weights"]
    return (weights["type"], weights["num_bits"]), weights.get("group_size")


def _scheme(format: Format) -> dict[str, Any]:
    scheme = format.scheme()
    assert scheme is not None
    inputs = format.activations and USUAL | {"num_bits": 8, "dynamic": True} | INPUTS[format.activations]
    return {"format": scheme[0], "weights": USUAL | scheme[1], "input_activations": inputs}


class CompressedTensors(Foreign):
    marker = "weight_scale"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if config.get("transform_config"):
            raise QuantKitError(ROTATES)
        layout, sparsity = str(config.get("format")), config.get("sparsity_config") or {}
        if "marlin" in layout or sparsity.get("format", "dense") != "dense":
            raise QuantKitError("sparse layouts cannot be imported")
        if layout == "dense" or config.get("quantization_status", "compressed") not in ("compressed", "frozen"):
            raise QuantKitError("this checkpoint was saved before it was compressed")
        if config.get("kv_cache_scheme"):
            self.notes.add("the key-value cache is not quantised, as it was in the source")

    def rows(self, headers: Mapping[str, Tensor]) -> int:
        codes = _codes(headers)
        return len(codes) * (lut3.ROWS if codes.dim() == 3 else 1)

    def read(self, name: str, kind: str, tensors: Mapping[str, Tensor]) -> Matrix:
        group = self._group(name, kind)
        arguments = dict.fromkeys(DEFINING) | USUAL | group["weights"]
        stored, shape = self._tidy(tensors, arguments)
        options = {
            "activations": self._inputs(group.get("input_activations")),
            "group_size": arguments["group_size"],
            "zero_point": not arguments["symmetric"],
            "scale_dtype": dtype_name(stored["weight_scale"]),
        }
        for format in _formats_with(options):
            ours = _scheme(format)["weights"]
            if all(ours.get(key) == arguments.get(key) for key in DEFINING) and _same(format.empty(shape), stored):
                if "weight_g_idx" in tensors:
                    return in_groups(QuantWeight.unpack(format, stored, shape), tensors["weight_g_idx"])
                return Matrix(Packed(format, shape), stored)
        scheme = f"{arguments['num_bits']}-bit {arguments['type']} weights by {arguments['strategy']}"
        raise QuantKitError(f"no format of quantkit's has {scheme} in tensors like these")

    def _group(self, name: str, kind: str) -> Mapping[str, Any]:
        """A layer's own name comes before a pattern, and that before a class."""

        def rank(target: str) -> int:
            matched = target.startswith("re:") and re.match(target[3:], name)
            return 0 if target == name else 1 if matched else 2 if target == kind else 3

        groups = self.config["config_groups"].values()
        best, group = min(((rank(t), group) for group in groups for t in group["targets"]), key=lambda pair: pair[0])
        if best == 3 or not group.get("weights"):
            raise QuantKitError("config.json gives it no scheme")
        if group.get("output_activations"):
            self.notes.add("layers' outputs are not rounded, as they were in the source")
        return group

    def _tidy(self, tensors: Mapping[str, Tensor], arguments: dict[str, Any]) -> tuple[dict[str, Tensor], Shape]:
        """The tensors as quantkit has them, and the weight's shape. `arguments` are changed to match."""
        stored = {key: tensors[key] for key in ("weight_scale", "weight_codebook") if key in tensors}
        codes = stored["weight_packed"] = _codes(tensors)
        n, bits = self.rows(tensors), arguments["num_bits"]
        k = int(tensors["weight_shape"][1]) if "weight_shape" in tensors else codes.nbytes * 8 // bits // n
        if "weight_global_scale" in tensors:
            stored["weight_global_scale"] = tensors["weight_global_scale"].float().view(1)

        scale = stored["weight_scale"]
        if arguments["strategy"] == "tensor":
            scale = scale.view(1, 1).repeat(n, 1)
        if scale.shape == (n, 1) and (arguments["group_size"] or 0).bit_count() != 1:
            arguments |= {"strategy": "channel", "group_size": None}
        grouped = arguments["type"] == "int" and (arguments["group_size"] or not arguments["symmetric"])
        stored["weight_scale"] = self.narrowed(scale) if grouped else scale

        if not arguments["symmetric"]:
            zero = tensors["weight_zero_point"]
            if zero.dtype == torch.int8:  # early versions did not pack them
                fields = (zero.T.int() + 2 ** (bits - 1)).to(torch.uint8)
                zero = pack_bits(pad(fields, 1, 32 // bits), bits).view(torch.int32).T
            stored["weight_zero_point"] = zero
        return stored, (n, k)

    def _inputs(self, arguments: Mapping[str, Any] | None) -> str | None:
        if not arguments:
            return None
        if arguments["num_bits"] != 8:
            self.notes.add(f"activations are not rounded, and in the source they have {arguments['num_bits']} bits")
            return None
        if arguments.get("group_size") == MX_BLOCK and arguments["type"] == "float":
            return "mxfp8"
        if arguments["strategy"] != "token" or not arguments.get("symmetric", True):
            self.notes.add("activations get a symmetric scale for each token, in place of the source's scales")
        return "int8" if arguments["type"] == "int" else "fp8"


def _codes(tensors: Mapping[str, Tensor]) -> Tensor:
    return tensors["weight_packed" if "weight_packed" in tensors else "weight"]


def _formats_with(options: Mapping[str, Any]) -> Iterator[Format]:
    """Each format that compressed-tensors has, with those of the options that it knows."""
    for kind in FORMATS.values():
        with suppress(QuantKitError):
            format = kind(**{field.name: options[field.name] for field in fields(kind)})
            if format.scheme():
                yield format


def _same(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> bool:
    ours, theirs = ({key: (t.shape, t.dtype) for key, t in tensors.items()} for tensors in (expected, found))
    return ours == theirs

"""A model's weight files, read a few tensors at a time."""

import json
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantkit.errors import QuantKitError, blame

CONFIG = "config.json"
INDEX = ".index.json"  # after the name of the single file that it stands for
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Shards:
    """`headers` has every tensor's shape and dtype, on the meta device. No file stays open between reads."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self.headers: dict[str, Tensor] = {}
        self.file_of: dict[str, Path] = {}
        for file in self.files:
            with blame(f"cannot read {file}", SafetensorError, OSError, RuntimeError, KeyError, pickle.PickleError):
                headers = _read_headers(file)
            if twice := headers.keys() & self.headers.keys():
                raise QuantKitError(f"{min(twice)} is in both {self.file_of[min(twice)].name} and {file.name}")
            self.headers |= headers
            self.file_of |= dict.fromkeys(headers, file)

    @property
    def nbytes(self) -> int:
        return sum(header.nbytes for header in self.headers.values())

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        by_file = defaultdict(list)
        for key in keys:
            by_file[self.file_of[key]].append(key)
        return {key: tensor for file, keys in by_file.items() for key, tensor in _read(file, keys).items()}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load from a folder."""
    for name in (SAFETENSORS, PICKLE):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / (name + INDEX)).is_file():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise QuantKitError(f"{index} lists no tensors")
            names = sorted({str(name) for name in weight_map.values()})
            if outside := [name for name in names if Path(name).name != name]:
                raise QuantKitError(f"{index} points outside its folder, to {outside[0]!r}")
            return [folder / name for name in names]
    raise QuantKitError(f"{folder} has no weights: neither {SAFETENSORS} nor {PICKLE}, nor an index of shards")


def read_json(path: Path) -> dict[str, Any]:
    with blame(f"cannot read {path}", OSError, ValueError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise QuantKitError(f"{path} does not hold a JSON object")
    return content


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A config that has the model loaded in this type."""
    keys = "dtype", *config.keys() & {"torch_dtype"}
    return config | dict.fromkeys(keys, str(dtype).removeprefix("torch."))


def _read_headers(file: Path) -> dict[str, Tensor]:
    if file.suffix != ".safetensors":
        return {key: tensor.to("meta") for key, tensor in _unpickle(file).items()}
    with safe_open(file, "pt") as opened:
        slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118 (it is no dict)
        return {
            key: torch.empty(s.get_shape(), dtype=DTYPES[s.get_dtype()], device="meta") for key, s in slices.items()
        }


def _read(file: Path, keys: list[str]) -> dict[str, Tensor]:
    if file.suffix != ".safetensors":
        tensors = _unpickle(file)
        return {key: tensors[key].clone() for key in keys}  # a pickle's tensors may share storage
    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in keys}


def _unpickle(file: Path) -> dict[str, Tensor]:
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))

"""A model whose weights stay on disk until a part of it is needed."""

import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from quantkit.checkpoint.manifest import Manifest
from quantkit.checkpoint.shards import Shards, weight_files
from quantkit.errors import QuantKitError
from quantkit.hf import auto
from quantkit.hf.quantizer import open_checkpoint
from quantkit.hf.structure import REST, find_blocks, inside
from quantkit.hf.weights import Weights
from quantkit.nn import PackedModule

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class LazyModel:
    """`model` starts as a skeleton on the meta device. `load` fills in any part of it, on `device` and in `dtype`.

    A part is a module's name, or REST for all that is in no block. With `manifest`, the files are quantkit's own.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device | str = "cpu",
        trust_remote_code: bool = False,
        files: Sequence[Path] | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        self.folder, self.device, self.trust_remote_code = folder, torch.device(device), trust_remote_code
        config = auto.read_config(folder, trust_remote_code)
        self.shards = Shards(files or weight_files(folder))
        floats = [header for header in self.shards.headers.values() if header.dtype in FLOATS]
        self.dtype: torch.dtype = max(floats, key=Tensor.numel).dtype if floats else torch.float32
        self.model = auto.skeleton(folder, config, self.dtype, trust_remote_code)
        self.blocks = find_blocks(self.model)
        if manifest:
            open_checkpoint(self.model, manifest, self.shards.files)
        self.weights = Weights(self.model, self.shards, convert=manifest is None)
        self.weights.check(self.model.state_dict())
        self.aliases = self._find_aliases()
        self._names = [name for name in self.model.state_dict() if name in self.weights.headers or name in self.aliases]
        self._fill_in_the_unstored()

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return auto.load_tokenizer(self.folder, self.trust_remote_code)

    def names(self, part: str) -> list[str]:
        """The part's tensors, by their names in the state dict."""
        if part == REST:
            return [name for name in self._names if not inside(name, self.blocks)]
        return [name for name in self._names if name.startswith(part + ".")]

    def load(self, part: str) -> nn.Module:
        """Read a part afresh. Changes to its tensors never reach the files."""
        origins = {name: self.aliases.get(name, name) for name in self.names(part)}
        loaded = {
            origin: self._wrap(origin, tensor.to(self.device, self._dtype_of(origin, tensor)))
            for origin, tensor in self.weights.read(dict.fromkeys(origins.values())).items()
        }
        for name, origin in origins.items():
            self._set(name, loaded[origin])
        return self.model.get_submodule(part)

    def unload(self, part: str) -> None:
        for name in self.names(part):
            self._set(name, self._wrap(name, self.model.get_parameter_or_buffer(name).data.to("meta")))
        _trim_heap()

    @contextmanager
    def loaded(self, part: str) -> Iterator[nn.Module]:
        try:
            yield self.load(part)
        finally:
            self.unload(part)

    @contextmanager
    def streamed(self, keep: int = 0) -> Iterator[PreTrainedModel]:
        """The whole model, ready to run: each block is loaded for its own forward pass. REST must be loaded.

        As many blocks as fit in `keep` bytes stay loaded between passes.
        """
        with ExitStack() as stack:
            for block in self.blocks:
                stack.callback(self.unload, block)
                keep -= self.nbytes(block)
                if keep >= 0:
                    self.load(block)
                else:
                    module = self.model.get_submodule(block)
                    stack.enter_context(module.register_forward_pre_hook(_hook(self.load, block)))
                    stack.enter_context(module.register_forward_hook(_hook(self.unload, block)))
            yield self.model

    def failure(self) -> str | None:
        """What goes wrong in one forward pass on a few tokens, if anything. REST must be loaded."""
        config, tokens = self.model.config, torch.arange(4, 12, device=self.device)[None]
        inputs = {"input_ids": tokens}
        if self.model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
            frames = 2 * getattr(config, "max_source_positions", 8)
            inputs = {"input_features": tokens.new_zeros(1, config.num_mel_bins, frames, dtype=self.dtype)}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens
        try:
            with self.streamed() as model, torch.no_grad():
                return "its output is NaN" if model(**inputs)[0].isnan().any() else None
        except Exception as error:
            return f"{type(error).__name__}: {error}".splitlines()[0]

    def nbytes(self, part: str) -> int:
        """The memory that a part takes once loaded."""
        headers = {name: self.weights.headers[name] for name in self.names(part) if name not in self.aliases}
        return sum(header.numel() * self._dtype_of(name, header).itemsize for name, header in headers.items())

    def state(self, part: str) -> dict[str, Tensor]:
        """A loaded part's tensors as they are now, in the files' dtypes, and tied ones once."""
        return {name: self._as_stored(name) for name in self.names(part) if name not in self.aliases}

    def check_finite(self) -> None:
        """Read every parameter once, and name the first that is damaged."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False)).keys() & self.weights.headers.keys()
        for part in (*self.blocks, REST):
            for name, tensor in self.weights.read(name for name in self.names(part) if name in parameters).items():
                if tensor.dtype in FLOATS and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
                    raise QuantKitError(f"{name} holds NaN or infinite values")

    def _as_stored(self, name: str) -> Tensor:
        """A tensor that loading has rounded, and nothing has changed since, keeps the file's own values."""
        tensor, dtype = self.model.get_parameter_or_buffer(name).data, self.weights.headers[name].dtype
        if tensor.dtype != dtype and torch.promote_types(tensor.dtype, dtype) != tensor.dtype:
            stored = self.weights.read([name])[name]
            if torch.equal(stored.to(tensor), tensor):
                return stored
        return tensor.to(dtype)

    def _find_aliases(self) -> dict[str, str]:
        """For each tied tensor, the stored one that it equals. As in transformers, two that differ are not tied."""
        ties, stored, aliases = self.model.all_tied_weights_keys, self.weights.headers, {}
        for origin in dict.fromkeys(ties.values()):
            group = [origin, *(name for name, other in ties.items() if other == origin)]
            first = next((name for name in group if name in stored), None)
            for name in group:
                if first is None or name == first:
                    continue
                if name not in stored or torch.equal(*self.weights.read([first, name]).values()):
                    aliases[name] = first
                else:
                    del ties[name]
                    self._set(name, self._wrap(name, stored[name].to(self.dtype)))
        return aliases

    def _fill_in_the_unstored(self) -> None:
        """Let transformers compute what no checkpoint holds, such as rotary frequencies."""
        tensors = [*self.model.named_parameters(), *self.model.named_buffers(remove_duplicate=False)]
        stored = set(self._names)
        for name, tensor in tensors:
            if name in stored:
                tensor._is_hf_initialized = True  # type: ignore[attr-defined]
            else:
                self._set(name, self._wrap(name, torch.zeros_like(tensor, device=self.device)))
        self.model.initialize_weights()

    def _dtype_of(self, name: str, stored: Tensor) -> torch.dtype:
        owner, _, leaf = name.rpartition(".")
        packed = isinstance(self.model.get_submodule(owner), PackedModule) and leaf.startswith("weight_")
        if packed or stored.dtype not in FLOATS:
            return stored.dtype
        wide = any(part in name for part in self.model._get_dtype_plan(self.dtype))
        return torch.float32 if wide else self.dtype

    def _wrap(self, name: str, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(self.model.get_parameter_or_buffer(name), nn.Parameter)
        return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(owner), leaf, tensor)


def _trim_heap() -> None:
    """glibc keeps freed memory that lies between small live objects, which would add up with every block."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _hook(act: Any, block: str) -> Any:
    """A module's hook that leaves its inputs and outputs alone."""

    def hook(*_: Any) -> None:
        act(block)

    return hook

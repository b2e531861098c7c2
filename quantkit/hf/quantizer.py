"""The plugin through which `from_pretrained` loads quantkit's checkpoints, or quantises a dense one on the way in."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from quantkit.checkpoint.manifest import MARKER, METHOD, Manifest, Packed
from quantkit.checkpoint.shards import Shards
from quantkit.errors import QuantKitError, blame
from quantkit.hf.auto import check_depth
from quantkit.hf.config import QuantKitConfig
from quantkit.hf.dequantize import dequantize
from quantkit.hf.layers import Layer, find_layers, replace_layers, twins
from quantkit.hf.structure import find_blocks, inside
from quantkit.hf.weights import Names, Weights
from quantkit.nn import PackedModule
from quantkit.recipe import Recipe

if TYPE_CHECKING:
    from quantkit.hf.parallel import TensorParallel


@register_quantizer(METHOD)
class QuantKitQuantizer(HfQuantizer):
    quantization_config: QuantKitConfig

    def __init__(self, quantization_config: QuantKitConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.manifest = quantization_config.manifest() if self.pre_quantized else Manifest({})
        self.pending: dict[str, Layer] = {}  # by the dense weight's key: what is yet to be quantised
        self.twins: list[Layer] = []  # tied to one of those
        self.importance: dict[str, Tensor | None] = {}  # of each layer's inputs
        self.dtypes: dict[str, torch.dtype] = {}
        self.parallel: TensorParallel | None = None

    def update_tp_plan(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The only hook that sees the config before a model is built from it."""
        check_depth(config.to_dict())
        return config

    update_attn_implementation = update_tp_plan  # which has that place after transformers 5.17

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        parallel = _wants_tensor_parallel(model, self.pre_quantized)
        if self.pre_quantized:
            self._expect_packed(model, files, parallel)
        else:
            self._expect_dense(model, files)

    def _expect_packed(self, model: PreTrainedModel, files: list[Path], parallel: bool) -> None:
        _check_confined(files, Path(model.config.name_or_path))
        self.manifest = open_checkpoint(model, self.manifest, files)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), MARKER}
        if parallel:
            from quantkit.hf.parallel import TensorParallel  # not every build of torch has DTensor

            self.parallel = TensorParallel(model, self.manifest.layers, Weights(model, Shards(files), convert=False))
        self.dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def _expect_dense(self, model: PreTrainedModel, files: list[Path]) -> None:
        layers, recipe = find_layers(model), self.quantization_config.recipe
        plan = Recipe.from_dict(recipe).resolve(layers, dict(model.named_modules()))
        self.manifest = Manifest({name: Packed(f, layers[name].shape) for name, f in plan.formats.items()}, recipe)
        self.pending = {layers[name].key: layers[name] for name in plan.formats}
        self.twins = twins(layers, plan.formats)
        if files:
            from quantkit.algorithms.rtn import Guess  # loading a packed checkpoint needs no algorithm

            weights = Weights(model, Shards(files))
            guess = Guess(model, layers, lambda key: weights.read([key])[key])
            with torch.device("cpu"):  # the model is being built on the meta device
                self.importance = {name: guess.energy(name) for name in plan.formats}

    def update_weight_conversions(self, conversions: list[Any], *model: PreTrainedModel) -> list[Any]:
        """A checkpoint of quantkit's has the model's own layouts, so nothing in it is to be fused or transposed."""
        return [c for c in conversions if not (self.pre_quantized and isinstance(c, WeightConverter))]

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.pending

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        if param_name not in self.pending:
            return param.element_size()
        return self.manifest.layers[self.pending[param_name].name].nbytes / param.numel()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if self.pending:
            raise QuantKitError(f"the checkpoint lacks the tensor {min(self.pending)}")
        for name, parameter in model.named_parameters():
            # transformers 5.17 leaves a tensor in the file's dtype if it had to rename it.
            if parameter.dtype != self.dtypes.get(name, parameter.dtype) and not _kept_in_float32(model, name):
                parameter.data = parameter.data.to(self.dtypes[name])
        if self.parallel:
            self.parallel.fill()
        for twin in self.twins:
            _check_tied(twin)
            twin.tie()
        for name in self.manifest.layers.keys() - (self.parallel.layers if self.parallel else ()):
            _settle(layer := model.get_submodule(name), _borrowers(model, name))
            if layer.weight.is_meta and not self.pre_quantized:  # accelerate would fetch the source's dense weight
                offloaded = layer._hf_hook.weights_map.dataset
                offloaded.state_dict[f"{name}.weight"] = torch.empty(0, dtype=layer.weight.dtype)
        model._weight_conversions = []  # save under the model's own names
        model.config.quantization_config = QuantKitConfig.from_manifest(self.manifest)
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, ties = model.state_dict(), model.all_tied_weights_keys
        borrowed = {key for key in ties if f"{key.rpartition('.')[0]}.weight_packed" in ties}
        return {key: tensor for key, tensor in state.items() if key not in borrowed} | {MARKER: torch.empty(0)}, {}

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
        return dequantize(model, dtype)

    def is_serializable(self) -> bool:
        return self.parallel is None

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    @property
    def is_compileable(self) -> bool:
        return True


class _Quantize(ConversionOps):
    """Swaps each layer as its dense weight arrives, so that one such weight is in memory at a time."""

    def __init__(self, quantizer: QuantKitQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        out = {}
        for key, value in tensors.items():
            dense = value[0] if isinstance(value, list) else value
            if (layer := self.quantizer.pending.pop(key, None)) is None:
                out[key] = dense
                continue
            packed, importance = self.quantizer.manifest.layers[layer.name], self.quantizer.importance.get(layer.name)
            with blame(layer.name):
                out |= layer.tensors(packed.format.quantize(layer.as_matrix(dense), importance), dense)
            layer.replace(packed)
            kwargs["missing_keys"].discard(key)
        return out


def open_checkpoint(model: PreTrainedModel, manifest: Manifest, files: list[Path]) -> Manifest:
    """Validate a checkpoint and put its packed layers in the skeleton. Returns the manifest in the model's names."""
    if not files:  # the caller brought a state dict
        replace_layers(model, manifest.layers)
        return manifest
    if any(file.suffix != ".safetensors" for file in files):
        raise QuantKitError("a quantkit checkpoint keeps its weights in safetensors files only")
    shards = Shards(files)
    manifest.check(shards.headers)

    # Another class of the same family, such as the base model, may name the layers otherwise or lack some.
    whole = type(model).__name__ in (model.config.architectures or ())
    names, by_key = Names(model, convert=False), {layer.key: name for name, layer in find_layers(model).items()}
    layers = {}
    for name, entry in manifest.layers.items():
        found = by_key.get(names.find(f"{name}.weight")[0] or names.find(name)[0] or "")
        if found or whole:
            layers[found or name] = entry
    replace_layers(model, layers)
    blocks = find_blocks(model)
    Weights(model, shards, convert=False).check(key for key in model.state_dict() if whole or inside(key, blocks))
    return Manifest(layers, manifest.recipe)


def _wants_tensor_parallel(model: PreTrainedModel, pre_quantized: bool) -> bool:
    distributed = getattr(model.config, "distributed_config", None)
    kinds = {kind for kind in ("tp", "ep", "pp", "fsdp") if (getattr(distributed, f"{kind}_size", 1) or 1) > 1}
    if kinds - {"tp"} or getattr(distributed, "enable_expert_parallel", False):
        raise QuantKitError("a quantised model can be spread with `tp_size` or `device_map` only")
    if kinds and not pre_quantized:
        raise QuantKitError("tensor parallelism needs a saved checkpoint; run `quantkit quantize` first")
    return bool(kinds)


def _check_confined(files: list[Path], folder: Path) -> None:
    """Links are not resolved: the hub's cache is made of them."""
    for file in files if folder.is_dir() else ():
        if not file.is_relative_to(folder) or ".." in file.relative_to(folder).parts:
            raise QuantKitError(f"the checkpoint's index points outside its folder, to {file}")


def _check_tied(twin: Layer) -> None:
    """After quantising while loading: the files may have held a matrix for this layer after all."""
    origin: Any = twin.model.get_submodule(str(twin.origin))
    if origin.weight.is_meta or twin.weight.is_meta:
        raise QuantKitError("tied embeddings cannot be offloaded while they are quantised; run `quantkit quantize`")
    if twin.weight.numel() and not torch.equal(origin.format.quantize(twin.weight).codes, origin.quantized().codes):
        raise QuantKitError(f"config.json ties {twin.name} to {twin.origin}, but their weights differ")


def _borrowers(model: PreTrainedModel, name: str) -> list[Any]:
    ties = model.all_tied_weights_keys.items()
    return [model.get_submodule(key.rpartition(".")[0]) for key, source in ties if source == f"{name}.weight_packed"]


def _settle(layer: nn.Module, twins: list[PackedModule]) -> None:
    """Undo what the loader does to float tensors, then hand a resident layer to its kernels."""
    assert isinstance(layer, PackedModule)
    layer.weight.requires_grad_(False)
    for key, stored in layer.format.empty(layer.shape).items():
        parameter = layer.get_parameter(key).requires_grad_(False)
        parameter.data = parameter.data.to(stored.dtype)
    if not any(parameter.is_meta for parameter in layer.parameters()):  # an offloaded layer is on the meta device
        layer.share([twin for twin in twins if twin.weight.device == layer.weight.device])
        for module in (layer, *twins):
            module.prepare()


def _kept_in_float32(model: PreTrainedModel, name: str) -> bool:
    kept = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
    return model.get_parameter(name).dtype == torch.float32 and any(part in name for part in kept)

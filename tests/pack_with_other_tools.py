"""Writes packed_by_other_tools.safetensors: one layer as each tool's own code packs it, and as that tool decodes it.

It needs auto-gptq 0.7.1, GPTQModel 7.7.0 and AutoAWQ 0.2.9, which the tests do not.
"""

import copy
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear as AutoGptqLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

SIDE = 64


def rounded(bits, group, symmetric=False, shuffled=False, lowest_zero=1):
    """A layer whose weights lie on a random grid, and that grid's scales, zeros and g_idx."""
    shape, g_idx = (SIDE, SIDE // group), torch.arange(SIDE, dtype=torch.int32) // group
    g_idx = g_idx[torch.randperm(SIDE)] if shuffled else g_idx
    scales = ((torch.rand(shape) + 1) / 2 ** (bits + 4)).half().float()
    zeros = torch.full(shape, 2.0 ** (bits - 1)) if symmetric else torch.randint(lowest_zero, 2**bits, shape).float()
    linear = torch.nn.Linear(SIDE, SIDE, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (SIDE, SIDE)) - zeros[:, g_idx]) * scales[:, g_idx])
    return linear, scales, zeros, g_idx


def auto_gptq(bits, group, **options):
    layer = AutoGptqLinear(bits, group, SIDE, SIDE, bias=False)
    layer.pack(*rounded(bits, group, **options))
    dense = layer(torch.eye(SIDE)).T
    return layer.half().state_dict() | {"dense": dense}


def gptqmodel(bits, group, version, **options):
    layer = TorchLinear(
        bits, group, sym=False, desc_act=True, in_features=SIDE, out_features=SIDE, register_buffers=True
    )
    layer.pack(*rounded(bits, group, lowest_zero=0, **options))
    decoder = copy.deepcopy(layer)
    decoder.post_init()
    if version == 1:
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return layer.state_dict() | {"dense": decoder.dequantize_weight().T}


def autoawq(group):
    linear, scales, zeros, _ = rounded(4, group, lowest_zero=0)
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    return layer.state_dict() | {"dense": dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group).T}


torch.manual_seed(0)
layers = {
    "auto-gptq 4": auto_gptq(4, 32, symmetric=True),
    "auto-gptq 4 desc_act": auto_gptq(4, 32, shuffled=True),
    "auto-gptq 8 rows": auto_gptq(8, SIDE),
    "gptqmodel 4 v1": gptqmodel(4, 16, 1),
    "gptqmodel 4 v2": gptqmodel(4, 32, 2),
    "gptqmodel 8 v2 desc_act": gptqmodel(8, 32, 2, shuffled=True),
    "autoawq": autoawq(32),
}
tensors = {
    f"{name}.{key}": (tensor.half() if key == "dense" else tensor).contiguous()
    for name, layer in layers.items()
    for key, tensor in layer.items()
}
save_file(tensors, Path(__file__).with_name("packed_by_other_tools.safetensors"))

"""Other projects' symmetric int4 kernels, groups of 128, as modules with random weights. For kernel_speed.py.

`humming` needs the package humming-kernels, and `gemlite` the package gemlite.
"""

import json

import torch
from torch import Tensor, nn

GROUP = 128


def _codes_and_scales(n: int, k: int) -> tuple[Tensor, Tensor]:
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    return codes, torch.rand(n, k // GROUP, dtype=torch.bfloat16, device="cuda") / 100


class TorchInt4(nn.Module):
    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        codes, scales = _codes_and_scales(n, k)
        self.packed = nn.Buffer(torch._convert_weight_to_int4pack(codes[:, : k // 2] * 16 + codes[:, k // 2 :], 8))
        self.scales_and_zeros = nn.Buffer(nn.functional.pad(scales.T[..., None], (0, 1)).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.flatten(0, -2), self.packed, GROUP, self.scales_and_zeros)
        return y.unflatten(0, x.shape[:-1])


class Humming(nn.Module):
    """With its own choice of launch settings, and programmatic dependent launch turned on."""

    def __init__(self, n: int, k: int) -> None:
        from humming.layer import HummingLayer

        super().__init__()
        layer = HummingLayer(n, k, {"dtype": "uint4", "group_size": GROUP}, None, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"))
        layer.transform()
        self.packed, self.scales, self.locks = (
            nn.Buffer(t.data) for t in (layer.weight, layer.weight_scale, layer.locks)
        )
        self.product = lambda *args: _humming_product(layer.humming_config, *args)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.packed, self.scales, self.locks)


def _humming_product(config: object, x: Tensor, packed: Tensor, scales: Tensor, locks: Tensor) -> Tensor:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    (settings,) = (choice for above, up_to, choice in get_heuristics_config(config) if above < len(x) <= up_to)
    return humming_forward(
        config, x, packed, scales, locks=locks, tuning_config=json.dumps(settings | {"use_pdl": True})
    )


class GemLite(nn.Module):
    """With the launch settings that it ships for the card, and its own tuning where it has none."""

    def __init__(self, n: int, k: int) -> None:
        import gemlite

        super().__init__()
        gemlite.set_kernel_caching(True)  # or one token costs a second kernel, which zeroes the output
        codes, scales = _codes_and_scales(n, k)
        self.layer = gemlite.GemLiteLinear(4, GROUP, k, n, gemlite.DType.BF16, gemlite.DType.BF16)
        self.layer.pack(codes, scales, torch.full_like(scales, 8))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


PEERS = {"torch": TorchInt4, "humming": Humming, "gemlite": GemLite}

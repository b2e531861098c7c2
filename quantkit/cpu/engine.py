"""One layer's weight on the CPU: which loop a call takes, and with what arguments."""

import functools
import math
from array import array
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.cpu.decoders import Decoder, decoder_for
from quantkit.cpu.inputs import widened
from quantkit.cpu.launch import Launcher, load
from quantkit.cpu.layout import RUN, Layout
from quantkit.cpu.loops import Expand, Multiply, MultiplyPairs
from quantkit.cpu.targets import Target, host
from quantkit.cpu.vectors import LANES, WRITABLE
from quantkit.formats import Format, QuantWeight, Shape
from quantkit.formats.activations import ACTIVATIONS

PASSES = 8  # over the weight, at most; for more tokens, expanding it once for torch's own matmul is faster
BLOCK = 256  # tokens whose inputs stay in the cache while the weight goes by
PANEL = 2**20  # weights that are expanded at a time, for each thread
SHARE = 2**16  # multiplications that are worth handing to another thread


class CpuEngine:
    """See `nn.engine.Engine`."""

    stacking_rows = LANES

    def __init__(self, format: Format, shape: Shape, decoder: Decoder, target: Target) -> None:
        self.format, self.shape, self.decoder, self.target = format, shape, decoder, target
        strip = LANES, shape[1]
        blank = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in format.empty(strip).items()}
        self.layout = Layout(decoder.split(QuantWeight.unpack(format, blank, strip)))
        self.padding = -shape[1] % RUN
        self.round = ACTIVATIONS[format.activations] if format.activations else None
        self._kernels: dict[tuple[Any, ...], Launcher] = {}

    def pack(self, weight: QuantWeight) -> Tensor:
        return self.layout.pack(self.decoder.split(weight))

    def unpack(self, packed: Tensor) -> QuantWeight:
        weight = self.decoder.join(self.layout.unpack(packed), self.shape)
        return QuantWeight(self.format, weight.codes, weight.params)

    def dense(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        return self._expand(packed, dtype).T[: self.shape[0]]

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(x, packed, bias, self.shape[0])

    def grouped(self, x: Tensor, chosen: Tensor, packed: Tensor, stride: int) -> Tensor:
        """See `QuantExperts.forward`."""
        out, experts = x.new_empty(*chosen.shape, stride), packed.unflatten(0, (-1, stride // LANES))
        for expert in chosen.unique().tolist():
            routed = torch.where(chosen == expert)
            out[routed] = self._product(x[routed[: x.dim() - 1]], experts[expert], None, stride)
        return out

    def fused(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        norm: tuple[Tensor, float] | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor | None:
        """See `nn.engine.FusingEngine`."""
        dtype, (tokens, width), rows = x.dtype, x.shape, self.shape[0]
        plain = width == self.shape[1] and not (self.padding or rows % LANES or self.round)
        if not (plain and dtype in WRITABLE and 0 < tokens <= self.target.sums):
            return None
        out = x.new_empty(tokens, rows) if residual is None else residual
        inputs = widened(self.target, x.contiguous(), tokens, width, norm)
        pointers = inputs.buffer_info()[0], tokens, _address(bias), _address(residual)
        self._launch(self._multiplier(dtype, tokens), packed, out.data_ptr(), rows, *pointers)
        return F.silu(out[:, : rows // 2]).mul_(out[:, rows // 2 :]) if gated else out

    def _product(self, x: Tensor, packed: Tensor, bias: Tensor | None, features: int) -> Tensor:
        """With the first `features` rows of some strips."""
        dtype, (*batch, width), rows = x.dtype, x.shape, LANES * packed.shape[0]
        if not (x.is_cpu and dtype.is_floating_point and width == self.shape[1]):
            raise RuntimeError(
                f"expected floats of width {self.shape[1]} on the CPU, got {dtype} {list(x.shape)} on {x.device}"
            )
        if bias is not None:
            if rows != features or bias.shape != (rows,) or not bias.is_cpu:
                bias = F.pad(bias.cpu().expand(features), (0, rows - features))
            bias = (bias if bias.dtype == dtype else bias.to(dtype)).contiguous()
        tokens, out = math.prod(batch), x.new_empty(*batch, rows)
        if self.round:
            x = self.round(x.float())
        if tokens > self.target.sums and dtype == torch.bfloat16 and self.target.multiplies_pairs:
            self._multiply_pairs(self._padded(x).bfloat16(), tokens, packed, bias, out)
        elif dtype in WRITABLE and (tokens < PASSES * self.target.sums or self._outruns_torch(dtype)):
            self._multiply(self._padded(x), tokens, packed, bias, out)
        else:
            self._multiply_in_panels(x, packed, bias, out)
        return out if rows == features else out[..., :features].contiguous()

    def _outruns_torch(self, dtype: torch.dtype) -> bool:
        return self.target.outruns_blas and _matmul_dtype(dtype) == torch.float32

    def _padded(self, x: Tensor) -> Tensor:
        return (F.pad(x, (0, self.padding)) if self.padding else x).contiguous()

    def _multiply(self, x: Tensor, tokens: int, packed: Tensor, bias: Tensor | None, out: Tensor) -> None:
        dtype, rows, width = out.dtype, out.shape[-1], self.shape[1] + self.padding
        wide = None if x.dtype == torch.float32 else widened(self.target, x, tokens, width, None)
        source = x.data_ptr() if wide is None else wide.buffer_info()[0]
        for start in range(0, tokens, BLOCK):
            count = min(BLOCK, tokens - start)
            inputs, outputs = source + 4 * start * width, out.data_ptr() + dtype.itemsize * start * rows
            self._launch(self._multiplier(dtype, count), packed, outputs, rows, inputs, count, _address(bias))

    def _multiply_pairs(self, x: Tensor, tokens: int, packed: Tensor, bias: Tensor | None, out: Tensor) -> None:
        panels = x.new_empty(torch.get_num_threads(), x.shape[-1], MultiplyPairs.strips * LANES)
        blocks = (tensor.view(tokens, -1).tensor_split(-(-tokens // BLOCK)) for tensor in (x, out))
        for inputs, outputs in zip(*blocks, strict=True):
            count, rows = outputs.shape
            pointers = inputs.data_ptr(), count, _address(bias), 0, panels.data_ptr()
            self._launch(self._kernel(MultiplyPairs, x.dtype), packed, outputs.data_ptr(), rows, *pointers)

    def _multiply_in_panels(self, x: Tensor, packed: Tensor, bias: Tensor | None, out: Tensor) -> None:
        step = max(1, PANEL * torch.get_num_threads() // (LANES * self.shape[1]))
        x = x.to(_matmul_dtype(out.dtype))
        for start in range(0, len(packed), step):
            rows = slice(LANES * start, LANES * (start + step))
            part = None if bias is None else bias[rows].to(x.dtype)
            out[..., rows] = F.linear(x, self._expand(packed[start : start + step], x.dtype).T, part)

    def _expand(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """[K, 16 * strips]."""
        stride = LANES * (len(packed) | 1)  # odd, or a strip's stores would all fall in a few of the cache's sets
        out = packed.new_empty(
            self.shape[1] + self.padding, stride, dtype=dtype if dtype in WRITABLE else torch.float32
        )
        self._launch(self._kernel(Expand, out.dtype), packed, out.data_ptr(), stride)
        return out[: self.shape[1], : LANES * len(packed)].to(dtype)

    def _multiplier(self, dtype: torch.dtype, tokens: int) -> Launcher:
        return self._kernel(Multiply, dtype, min(self.target.sums, 1 << (tokens - 1).bit_length()))

    def _kernel(self, *key: Any) -> Launcher:
        """By a loop's class and its last fields. `load` has a cache too, whose key takes longer to hash."""
        if (kernel := self._kernels.get(key)) is None:
            kind, *options = key
            kernel = self._kernels[key] = load(
                kind(self.target, self.decoder, (*self.layout.dtypes.items(),), *options)
            )
        return kernel

    def _launch(
        self,
        kernel: Launcher,
        packed: Tensor,
        out: int,
        stride: int,
        x: int = 0,
        tokens: int = 1,
        bias: int = 0,
        residual: int = 0,
        panels: int = 0,
    ) -> None:
        """See `loops.Arguments`."""
        (strips, strip_bytes), columns = packed.shape, self.shape[1]
        if strip_bytes != self.layout.strip_bytes or not packed.is_contiguous():
            raise RuntimeError("the packed weight is not laid out for this layer")
        threads = torch.get_num_threads()
        # Long stretches let the processor prefetch, and several for each thread even out their ends.
        share = max(strips // (4 * threads), SHARE // (LANES * columns * tokens), 1)
        share += -share % MultiplyPairs.strips
        weight = [0, share, strips, packed.data_ptr(), strip_bytes, columns]
        arguments = array("q", [*weight, out, stride, x, tokens, bias, residual, panels, *self.layout.offsets])
        kernel(arguments, threads if strips > share else 1)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def _matmul_dtype(dtype: torch.dtype) -> torch.dtype:
    """Where oneDNN does not take a 16-bit type, torch's matmul is many times slower in it than in float32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None:
        return dtype
    native = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    return dtype if native else torch.float32


def cpu_engine(format: Format, shape: Shape) -> CpuEngine | None:
    """None if the format has no decoder, or the processor no vector instructions that the loops know."""
    decoder, target = decoder_for(format), host()
    return CpuEngine(format, shape, decoder, target) if decoder and target else None

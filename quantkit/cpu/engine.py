"""One layer's weight on the CPU: which loop a call takes, and with what arguments."""

from array import array

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.cpu.decoders import Decoder, decoder_for
from quantkit.cpu.launch import Launcher, load
from quantkit.cpu.layout import RUN, Layout
from quantkit.cpu.loops import Expand, Multiply
from quantkit.cpu.targets import Target, host
from quantkit.cpu.vectors import LANES
from quantkit.formats import Format, QuantWeight, Shape
from quantkit.formats.activations import ACTIVATIONS

CPU = torch.device("cpu")
WRITABLE = (torch.float32, torch.bfloat16, torch.float16)
PASSES = 8  # over the weight, at most; for more tokens, expanding it once for torch's own matmul is faster
BLOCK = 256  # tokens whose inputs stay in the cache while the weight goes by
PANEL = 2**20  # weights that are expanded at a time, for each thread
SHARE = 2**16  # multiplications that are worth handing to another thread


class CpuEngine:
    """See `nn.engine.Engine`."""

    def __init__(self, format: Format, shape: Shape, decoder: Decoder, target: Target) -> None:
        self.format, self.shape, self.decoder, self.target = format, shape, decoder, target
        strip = LANES, shape[1]
        blank = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in format.empty(strip).items()}
        self.layout = Layout(decoder.split(QuantWeight.unpack(format, blank, strip)))
        self.padding = -shape[1] % RUN
        self.round = ACTIVATIONS[format.activations] if format.activations else None
        self._kernels: dict[tuple[torch.dtype, int], Launcher] = {}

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

    def _product(self, x: Tensor, packed: Tensor, bias: Tensor | None, features: int) -> Tensor:
        """With the first `features` rows of some strips."""
        dtype, width, rows = x.dtype, self.shape[1], LANES * packed.shape[0]
        if not (x.is_cpu and x.is_floating_point() and x.shape[-1] == width):
            raise RuntimeError(
                f"expected floats of width {width} on the CPU, got {dtype} {list(x.shape)} on {x.device}"
            )
        if self.round:
            x = self.round(x.float())
        if bias is not None and (rows != features or bias.shape != (rows,) or not bias.is_cpu):
            bias = F.pad(bias.cpu().expand(features), (0, rows - features))
        few = x.numel() < PASSES * self.target.sums * width
        if (few and dtype in WRITABLE) or (dtype == torch.float32 and self.target.outruns_blas):
            out = self._multiply(x, packed, bias, dtype, rows)
        else:
            out = self._multiply_in_panels(x.to(dtype), packed, bias)
        return out if rows == features else out[..., :features].contiguous()

    def _multiply(self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype, rows: int) -> Tensor:
        tokens = x.numel() // self.shape[1]
        out = torch.empty((*x.shape[:-1], rows), dtype=dtype, device=CPU)
        x = (F.pad(x, (0, self.padding)) if self.padding else x).float().contiguous()
        bias = None if bias is None else bias.float().contiguous()
        for start in range(0, tokens, BLOCK):
            count = min(BLOCK, tokens - start)
            kernel = self._kernel(dtype, min(self.target.sums, 1 << (count - 1).bit_length()))
            inputs = x.data_ptr() + 4 * start * (self.shape[1] + self.padding)
            outputs = out.data_ptr() + dtype.itemsize * start * rows
            self._launch(kernel, packed, outputs, rows, inputs, count, 0 if bias is None else bias.data_ptr())
        return out

    def _multiply_in_panels(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        step = max(1, PANEL * torch.get_num_threads() // (LANES * self.shape[1]))
        products = []
        for start in range(0, len(packed), step):
            part = None if bias is None else bias[LANES * start : LANES * (start + step)].to(x.dtype)
            products.append(F.linear(x, self._expand(packed[start : start + step], x.dtype).T, part))
        return torch.cat(products, -1) if len(products) > 1 else products[0]

    def _expand(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """[K, 16 * strips]."""
        stride = LANES * (len(packed) | 1)  # odd, or a strip's stores would all fall in a few of the cache's sets
        out = packed.new_empty(
            self.shape[1] + self.padding, stride, dtype=dtype if dtype in WRITABLE else torch.float32
        )
        self._launch(self._kernel(out.dtype, 0), packed, out.data_ptr(), stride, 0, 1, 0)
        return out[: self.shape[1], : LANES * len(packed)].to(dtype)

    def _kernel(self, dtype: torch.dtype, tile: int) -> Launcher:
        """`Multiply` for this tile of tokens, or for none, `Expand`."""
        if (kernel := self._kernels.get((dtype, tile))) is None:
            facts = self.target, self.decoder, tuple(self.layout.dtypes.items()), dtype
            kernel = self._kernels[dtype, tile] = load(Multiply(*facts, tile) if tile else Expand(*facts))
        return kernel

    def _launch(self, kernel: Launcher, packed: Tensor, out: int, stride: int, x: int, tokens: int, bias: int) -> None:
        """See `loops.Arguments`."""
        (strips, strip_bytes), columns = packed.shape, self.shape[1]
        if strip_bytes != self.layout.strip_bytes or not packed.is_contiguous():
            raise RuntimeError("the packed weight is not laid out for this layer")
        threads = torch.get_num_threads()
        # Long stretches let the processor prefetch, and several for each thread even out their ends.
        share = max(strips // (4 * threads), SHARE // (LANES * columns * tokens), 2)
        arguments = [0, share, strips, packed.data_ptr(), strip_bytes, columns, out, stride, x, tokens, bias]
        kernel(array("q", arguments + self.layout.offsets), threads if strips > share else 1)


def cpu_engine(format: Format, shape: Shape) -> CpuEngine | None:
    """None if the format has no decoder, or the processor no vector instructions that the loops know."""
    decoder, target = decoder_for(format), host()
    return CpuEngine(format, shape, decoder, target) if decoder and target else None

"""One layer's kernels on one card: which loop takes a call, and what it is handed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.formats import Format, QuantWeight, Shape
from quantkit.formats.activations import ACTIVATIONS
from quantkit.kernels import between, boxes
from quantkit.kernels.decoders import decoder_for
from quantkit.kernels.dense import Dense
from quantkit.kernels.launch import HALVES, Card, address, launch, load
from quantkit.kernels.layout import STRIP
from quantkit.kernels.narrow import NO_EXTRAS, Extras, Narrow
from quantkit.kernels.tiling import Tiling, fastest
from quantkit.kernels.tokens import RoundTokens

MAX_PASSES = 4  # of the narrow loop, on a card without the wide one, before decoding the weight once is faster
ROUTES_PER_EXPERT = 4  # likewise, above which reading an expert once a route loses

Pointers = tuple[int, int, int, int, int]  # x, its scales, the weight, the bias, y
Run = Callable[[Tensor, int, Tensor, int, Tensor], None]  # x, its scales' address, the weight, the bias's address, y


class CudaEngine:
    stacking_rows = STRIP

    def __init__(self, format: Format, shape: Shape, device: torch.device) -> None:
        self.format, self.shape, self.device, self.card = format, shape, device, Card.of(device)
        self.decoder = decoder_for(format, shape[1], self.card)
        self.strips, self.records = math.ceil(shape[0] / STRIP), math.ceil(shape[1] / self.decoder.inputs)
        self.rows, self.columns = self.strips * STRIP, self.records * self.decoder.inputs  # with the padding
        self._runner = functools.lru_cache(1024)(self._choose_runner)
        self._narrow = functools.cache(self._plan_narrow)
        self._fusing = functools.lru_cache(1024)(self._plan_fusing)

    def pack(self, weight: QuantWeight) -> Tensor:
        packed = self.decoder.pack(weight)
        torch.cuda.synchronize(self.device)  # the loops read weights without waiting for the kernel before
        return packed

    def unpack(self, packed: Tensor) -> QuantWeight:
        return self.decoder.unpack(packed, self.shape)

    def dense(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        if self.decoder.operand:
            return self.unpack(packed).dequantize().to(dtype)
        out = packed.new_empty(self.rows, self.columns, dtype=dtype if dtype in HALVES else torch.float32)
        plan = Dense(self.decoder, HALVES.get(dtype, "f16"), self.card, float32=dtype not in HALVES)
        sizes = self.records, self.decoder.strip_bytes(self.records)
        launch(load(plan, self.device), self.strips, self.device, packed.data_ptr(), out.data_ptr(), *sizes)
        return out[: self.shape[0], : self.shape[1]].to(dtype)

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        tokens = x.numel() // self.shape[1]
        if (run := self._runner(tokens, x.dtype)) is None:
            return F.linear(self._rounded(x), self.dense(packed, x.dtype), None if bias is None else bias.to(x))
        y = x.new_empty(*x.shape[:-1], self.rows)
        x, scales = self._operand(x, tokens)
        bias = None if bias is None else self._readable(bias.to(y.dtype), self.rows)
        run(x, address(scales), packed, address(bias), y)
        return y if self.rows == self.shape[0] else y[..., : self.shape[0]].contiguous()

    def fused(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        norm: tuple[Tensor, float] | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor | None:
        if x.dtype not in HALVES:
            return None
        plan = self._fusing(x.dtype, len(x), norm is not None, gated, residual is not None)
        if norm is not None and (plan is None or not plan.norm):
            x = between.normalise(self.card, x, *norm)
        if plan is None:
            y = self.linear(x, packed, bias)
            y = between.gate(self.card, y) if gated else y
            return y if residual is None else between.add(self.card, y, residual)
        y = x.new_empty(len(x), plan.strips * STRIP) if residual is None else residual
        extras = Extras(norm[0].data_ptr(), norm[1]) if norm is not None and plan.norm else NO_EXTRAS
        self._launch_narrow(plan, (x.data_ptr(), 0, packed.data_ptr(), address(bias), y.data_ptr()), len(x), extras)
        return y

    def grouped(self, x: Tensor, chosen: Tensor, packed: Tensor, stride: int) -> Tensor:
        """[T, top_k, stride]: x, [T, K] or [T, top_k, K], through the `chosen` [T, top_k] blocks of `stride` rows."""
        (tokens, top_k), routes, experts = chosen.shape, chosen.numel(), self.rows // stride
        routes_per_row, y = top_k if x.dim() == 2 else 1, x.new_empty(tokens, top_k, stride)
        chosen = chosen.to(self.device, torch.int64).contiguous().flatten()
        plan = self._narrow(x.dtype, stride // STRIP, routes=top_k, one_token=True) if x.dtype in HALVES else None
        if plan is not None and plan.max_tokens and 0 < routes <= ROUTES_PER_EXPERT * experts:
            x, scales = self._operand(x, routes // routes_per_row)
            pointers = x.data_ptr(), address(scales), packed.data_ptr(), 0, y.data_ptr()
            extras = Extras(experts=chosen.data_ptr(), routes_per_row=routes_per_row)
            self._launch_narrow(plan, pointers, 1, extras, routes)
        elif routes:
            ranked, order = chosen.sort()
            ends = torch.searchsorted(ranked, torch.arange(experts, device=self.device), right=True, out_int32=True)
            rows = self._readable(self._rounded(x), self.columns).view(-1, self.columns)[order // routes_per_row]
            weights = self._readable(self.dense(packed, x.dtype), self.columns).view(experts, stride, -1)
            y.view(routes, stride)[order] = F.grouped_mm(rows, weights.mT, offs=ends)
        return y

    def _plan_narrow(self, dtype: torch.dtype, strips: int, **options: Any) -> Narrow:
        return Narrow(self.decoder, HALVES[dtype], self.card, strips, self.records, **options)

    def _plan_fusing(self, dtype: torch.dtype, tokens: int, norm: bool, gated: bool, residual: bool) -> Narrow | None:
        """Every program would repeat the norm, which pays for one token only."""
        if (self.rows, self.columns) != self.shape or self.strips % (1 + gated) or self.format.activations:
            return None
        steps = {"norm": norm and tokens == 1, "gated": gated, "residual": residual}
        plan = self._narrow(dtype, self.strips // (1 + gated), **steps, one_token=tokens == 1)
        return plan if tokens <= plan.max_tokens else None

    def _launch_narrow(self, plan: Narrow, pointers: Pointers, tokens: int, extras: Extras, routes: int = 1) -> None:
        launch(load(plan, self.device), routes * plan.programs, self.device, *pointers, tokens, *extras)

    def _choose_runner(self, tokens: int, dtype: torch.dtype) -> Run | None:
        if dtype not in HALVES or tokens == 0:
            return None
        plan = self._narrow(dtype, self.strips, one_token=tokens == 1)
        if tokens <= plan.max_tokens * (1 if self.card.has_wgmma else MAX_PASSES):
            return self._narrow_runner(plan, tokens)
        if self.card.has_wgmma:
            tiling = fastest(self.decoder, plan.half, self.card, self.strips, self.records, tokens)
            return self._wide_runner(tiling, tokens)
        return None

    def _narrow_runner(self, plan: Narrow, tokens: int) -> Run:
        """Eager decoding is bound by the host, so all that can be is looked up once."""
        kernel, device, programs = load(plan, self.device), self.device, plan.programs
        counts = {start: min(plan.max_tokens, tokens - start) for start in range(0, tokens, plan.max_tokens)}
        passes = [(start * plan.row_bytes, start * 2 * self.rows, n) for start, n in counts.items()]

        def run(x: Tensor, scales: int, packed: Tensor, bias: int, y: Tensor) -> None:
            for x_offset, y_offset, count in passes:
                pointers = x.data_ptr() + x_offset, scales, packed.data_ptr(), bias, y.data_ptr() + y_offset
                launch(kernel, programs, device, *pointers, count, *NO_EXTRAS)

        return run

    def _wide_runner(self, tiling: Tiling, tokens: int) -> Run:
        plan, programs, size = tiling.plan, tiling.programs, tiling.scratch_bytes
        kernel, device, width = load(plan, self.device), self.device, self.records * self.decoder.width
        sizes = tokens, self.strips, self.decoder.strip_bytes(self.records), *tiling.grid

        def run(x: Tensor, scales: int, packed: Tensor, bias: int, y: Tensor) -> None:
            y_map = boxes.of_y(y, tokens, self.rows) if plan.stages_output else 0
            maps, pointers = (
                (boxes.of_x(x, tokens, width, plan.x_gap), y_map),
                (scales, packed.data_ptr(), bias, y.data_ptr()),
            )
            scratch = y.new_empty(size, dtype=torch.uint8) if size else None
            launch(kernel, programs, device, *maps, *pointers, *sizes, address(scratch))

        return run

    def _rounded(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.format.activations](x.float()).to(x.dtype) if self.format.activations else x

    def _operand(self, x: Tensor, tokens: int) -> tuple[Tensor, Tensor | None]:
        """x as the tensor cores take it. For 8-bit ones that is two values an element, and a scale a token."""
        if self.decoder.operand is None:
            return self._readable(self._rounded(x), self.columns), None
        x = self._readable(x, self.columns)
        plan = RoundTokens(self.decoder.operand, HALVES[x.dtype], self.card, self.columns)
        out, scales = x.new_empty(tokens, self.columns // 2), x.new_empty(tokens, dtype=torch.float32)
        launch(load(plan, self.device), tokens, self.device, x.data_ptr(), out.data_ptr(), scales.data_ptr())
        return out, scales

    def _readable(self, tensor: Tensor, width: int) -> Tensor:
        """As kernels read it: on this card, contiguous, 16-byte aligned and padded with zeros to `width`."""
        if tensor.device != self.device:
            raise RuntimeError(f"the layer is on {self.device}, but its input is on {tensor.device}")
        if tensor.shape[-1] != width:
            tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
        if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)

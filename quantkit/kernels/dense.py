"""Decoding a whole weight, for gradients, for float32, and for long prompts on cards without `wgmma`."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantkit.kernels import ptx
from quantkit.kernels.launch import Card, build
from quantkit.kernels.layout import Decoder, decode_gains, load_gains, load_record


@dataclass(frozen=True)
class Dense:
    decoder: Decoder
    half: str
    card: Card
    float32: bool  # write that, and not `half`

    warps = 8

    def compile(self) -> Any:
        return build(dense, self, self.card, self.warps)


@gluon.jit
def dense(weight: gl.int64, out: gl.int64, records: gl.int32, strip_bytes: gl.int32, plan: gl.constexpr) -> None:
    """A program takes a strip, and its warps take turns at the records."""
    decoder: gl.constexpr = plan.decoder
    SIZE: gl.constexpr = 4 if plan.float32 else 2
    warp, lane = ptx.warp_and_lane()
    ptx.wait_for_previous_kernel(plan.card.overlaps)
    strip, pitch = gl.program_id(0).to(gl.int64), records * decoder.width * SIZE
    weight += strip * strip_bytes
    out += (16 * strip + 2 * (lane >> 2)) * pitch + 2 * SIZE * (lane & 3)
    gains = decode_gains(plan, load_gains(weight + records * decoder.record_bytes, lane))
    for record in range(warp, records, plan.warps):
        words = load_record(decoder, "global", weight + record * decoder.record_bytes, lane)
        for cell in gl.static_range(decoder.cells):
            pairs = decoder.decode(decoder, words, cell, plan.half)
            for i in gl.static_range(16):
                a, b = ptx.from_pair(pairs[i], plan.half)
                a, b = a * gains[i % 2], b * gains[i % 2]
                at = out + (i % 2 * pitch + SIZE * (record * decoder.width + 64 * cell + i // 2 * 8))
                ptx.store("global", at, (a, b) if plan.float32 else (ptx.to_pair(a, b, plan.half),))

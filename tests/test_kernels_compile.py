"""What can be checked without a GPU: the layout's round trip, the launch rules, and that every kernel compiles."""

import random
import re
import subprocess

import pytest
import torch
from test_formats import VARIANTS, gaussian

triton = pytest.importorskip("triton")

from quantkit.formats import FORMATS, get_format  # noqa: E402
from quantkit.kernels.attention import Attention  # noqa: E402
from quantkit.kernels.between import Between  # noqa: E402
from quantkit.kernels.decoders import decoder_for  # noqa: E402
from quantkit.kernels.dense import Dense  # noqa: E402
from quantkit.kernels.head import Head  # noqa: E402
from quantkit.kernels.launch import Card  # noqa: E402
from quantkit.kernels.narrow import Narrow  # noqa: E402
from quantkit.kernels.tiling import MAX_PARTS, TILES, fastest, plans, tilings  # noqa: E402
from quantkit.kernels.tokens import RoundTokens  # noqa: E402
from quantkit.kernels.work import POINT  # noqa: E402

AMPERE, ADA, HOPPER = CARDS = Card(80, 108, 163), Card(89, 128, 99), Card(90, 132, 227)
every_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.arch}")


def instructions(plan, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(plan.compile().asm["cubin"])
    command = [triton.knobs.nvidia.nvdisasm.path, tmp_path / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("card", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("format", VARIANTS, ids=repr)
def test_the_layout_gives_back_the_stored_bytes(format, card):
    for shape in [(64, 576), (1, 33), (7, 100), (33, 512)]:
        weight = format.for_shape(shape).quantize(gaussian(*shape) * torch.logspace(-6, 2, shape[0])[:, None])
        decoder = decoder_for(weight.format, shape[1], card)
        before, after = weight.pack(), decoder.unpack(decoder.pack(weight), shape).pack()
        assert before.keys() == after.keys()
        assert all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in before)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("columns", [576, 4096])
def test_the_layout_is_about_as_small_as_the_file(name, columns):
    format = get_format(name).for_shape((64, columns))
    decoder = decoder_for(format, columns, AMPERE)
    assert decoder.strip_bytes(columns // decoder.inputs) * 4 <= 1.02 * format.nbytes((64, columns))


@every_card
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_compiles_in_the_narrow_loop(name, card, tmp_path):
    half = "f16" if card is ADA else "bf16"
    plan = Narrow(
        decoder_for(get_format(name), 4096, card), half, card, strips=256, records=32, one_token=card is not ADA
    )
    assert re.search(r"[HIQ]MMA", instructions(plan, tmp_path))


@every_card
def test_the_fused_and_dense_kernels_compile(card, tmp_path):
    decoder = decoder_for(get_format("int4", group_size=32, zero_point=True), 576, card)
    assert "MUFU.RSQ" in instructions(
        Narrow(decoder, "bf16", card, 96, 9, norm=True, gated=True, one_token=True), tmp_path
    )
    assert "HMMA" in instructions(Narrow(decoder, "f16", card, 36, 9, residual=True, routes=2), tmp_path)
    assert "MUFU.RSQ" in instructions(Head("bf16", card, 576), tmp_path)
    for step in ("norm", "gate", "add"):
        assert "STG" in instructions(Between(step, "bf16", card, 5000), tmp_path)
    assert "STG" in instructions(Dense(decoder, "f16", card, float32=card is ADA), tmp_path)


@pytest.mark.parametrize(
    ("name", "tile"),
    [
        *((name, (16, 4, 1)) for name in FORMATS),
        *(("lut3", (tokens, *warps)) for warps, counts in TILES.items() for tokens in counts[::-3]),
        ("int8", (160, 8, 1)),
        ("w8a8", (256, 8, 1)),
    ],
    ids=str,
)
def test_the_wide_loop_compiles_with_its_mmas_in_flight_together(name, tile, tmp_path):
    decoder = decoder_for(get_format(name), 4096, HOPPER)
    plan = next(p for p in plans(decoder, "bf16", HOPPER, 32) if (p.tokens, p.strips, p.groups) == tile)
    code, cells = instructions(plan, tmp_path), plan.groups * plan.x_cells
    assert plan.compile().metadata.tensordesc_meta[0]["block_size"] == [plan.box_tokens // 8, cells, 8, 64]
    together = 4 * plan.tokens // plan.mma_tokens
    assert code.count("GMMA") == together * code.count("WARPGROUP.ARRIVE") > 0  # or ptxas has serialised them


@pytest.mark.parametrize("name", ["w8a8", "fp8"])
def test_tiles_of_two_mmas_compile_for_eight_bit_operands(name):
    offered = plans(decoder_for(get_format(name), 4096, HOPPER), "bf16", HOPPER, 32)
    halved = [plan for plan in offered if plan.mma_tokens < plan.tokens]
    assert halved and all("wgmma" in plan.compile().asm["ptx"] for plan in halved)


@pytest.mark.parametrize(
    ("half", "strips", "records", "options", "barriers"),
    [
        ("f16", 60, 9, {"norm": True, "one_token": True}, 3),  # at this width, x ends in the middle of a warp
        ("bf16", 60, 9, {"norm": True, "one_token": True}, 2),
        ("bf16", 16, 2, {"gated": True}, 1),
    ],
)
def test_no_barrier_is_copied_into_a_branch(half, strips, records, options, barriers, tmp_path):
    """Half a warp in each copy would hang the kernel."""
    decoder = decoder_for(get_format("lut3"), 64 * records, HOPPER)
    plan = Narrow(decoder, half, HOPPER, strips, records, **options)
    assert instructions(plan, tmp_path).count("BAR.SYNC") == barriers


@every_card
def test_attention_compiles(card, tmp_path):
    width, epsilon = (64, 1e-6) if card is ADA else (128, None)
    assert "HMMA" in instructions(Attention("bf16", card, 8, 3, width, 0.1, epsilon), tmp_path)


@pytest.mark.parametrize("operand", ["s8", "e4m3"])
def test_rounding_tokens_compiles(operand, tmp_path):
    assert "STG" in instructions(RoundTokens(operand, "bf16", HOPPER, 20480), tmp_path)


@pytest.mark.parametrize("format", VARIANTS, ids=repr)
def test_every_tiling_fits_the_card(format):
    for strips, columns, tokens in [
        (1, 64, 9),
        (36, 576, 300),
        (256, 14336, 16),
        (8016, 4096, 5000),
        (131 * 8, 8192, 64),
    ]:
        decoder = decoder_for(format, columns, HOPPER)
        records = -(-columns // decoder.inputs)
        for tiling in tilings(plans(decoder, "bf16", HOPPER, records), records, strips, tokens):
            plan = tiling.plan
            assert plan.weights_offset + plan.slots * plan.slot_bytes <= plan.barriers_offset
            assert max(plan.slots, plan.x_slots) <= 8  # each channel has room for so many barriers
            assert plan.groups == 1 or plan.sums_bytes <= plan.borrowed_slots * plan.x_slot_bytes
            assert plan.sums_bytes + 8 * plan.strips <= plan.part_bytes


def test_programs_share_every_step_once():
    decoder, draw, ragged = decoder_for(get_format("lut3"), 4096, HOPPER), random.Random(0), 0
    for _ in range(60):
        records, strips, tokens = draw.randint(1, 224), draw.randint(1, 2000), draw.randint(9, 3000)
        for tiling in tilings(plans(decoder, "bf16", HOPPER, records), records, strips, tokens):
            if tiling.shared:
                starts = torch.arange(tiling.sharers + 1) * tiling.grid[-1] >> POINT.value
                assert starts[-1] == tiling.shared * tiling.steps and starts.diff().min() > 0
                assert tiling.sharers <= min(MAX_PARTS * tiling.shared, tiling.programs)
                assert tiling.programs <= tiling.plan.places and (tiling.tiles - tiling.shared) % tiling.programs == 0
                ragged += tiling.sharers % tiling.shared > 0
    assert ragged > 100


@every_card
@pytest.mark.parametrize("name", FORMATS)
def test_one_token_fits_the_narrow_loop_at_the_widths_of_large_models(name, card):
    decoder = decoder_for(get_format(name), 28672, card)
    assert Narrow(decoder, "bf16", card, 512, 28672 // decoder.inputs).max_tokens >= 1


@pytest.mark.parametrize(("strips", "records"), [(256, 32), (512, 64), (1792, 32), (256, 112), (96, 12)])
def test_one_to_300_tokens_need_a_handful_of_kernels(strips, records):
    decoder = decoder_for(get_format("lut3"), 128 * records, HOPPER)
    assert len({fastest(decoder, "bf16", HOPPER, strips, records, tokens).plan for tokens in range(9, 301)}) <= 6

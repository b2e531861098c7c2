import itertools
import os
import subprocess
import sys

import pytest
import torch

from quantkit.algorithms import columns
from quantkit.algorithms.curvature import Curvature
from quantkit.algorithms.descent import descend
from quantkit.algorithms.gptq import Cost, gptq, round_with_feedback
from quantkit.formats import FORMATS, get_format

VARIANTS = [get_format(name) for name in FORMATS] + [get_format("int4", group_size=32, zero_point=True)]
every_format = pytest.mark.parametrize("format", VARIANTS, ids=repr)


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(size, seed):
    """The second moment of channels of unequal size that share a few strong directions."""
    x = gaussian(4 * size, size, seed=seed) + gaussian(4 * size, 8, seed=seed + 1) @ gaussian(8, size, seed=seed + 2)
    x *= gaussian(size, seed=seed + 3).exp()
    return x.T @ x / len(x)


def cost_of(hessian, rows, outputs=None, damping=0.01):
    sides = Curvature.flat(rows, hessian.device) if outputs is None else Curvature.of(outputs, damping)
    return Cost([Curvature.of(hessian[None], damping)], sides)


def damped(matrix, damping=0.01):
    matrix = matrix.double() / matrix.diag().median()
    return matrix + damping * (matrix.diag() + 1).diag()


def naive(weight, grid, hessian, order):
    """The textbook's update, on the flattened matrix: round one weight, move the others, and drop it from H^-1."""
    work, inverse, out = weight.double().flatten(), hessian.inverse(), torch.empty(weight.numel())
    for index in order:
        out[index] = grid.round(work.float().view_as(weight)).flatten()[index]
        work = work - (work[index] - out[index]) / inverse[index, index] * inverse[index]
        inverse = inverse - inverse[:, index, None] * inverse[index] / inverse[index, index]
    return out.view_as(weight)


@every_format
@pytest.mark.parametrize("shape", [(24, 160), (7, 33)], ids=str)
def test_with_an_identity_hessian_gptq_is_rounding(format, shape):
    weight, format = gaussian(*shape).bfloat16().float(), format.for_shape(shape)  # 16-bit weights do hit ties
    cost, rounded = cost_of(torch.eye(shape[1]), shape[0], damping=0), format.quantize(weight)
    assert torch.equal(round_with_feedback(weight, rounded.grid, cost)[0], rounded.codes)
    assert torch.equal(gptq(weight, format, cost, passes=2).dequantize(), rounded.dequantize())


@pytest.mark.parametrize("name", ["lut3", "int4", "nvfp4"])
@pytest.mark.parametrize("two_sided", [False, True])
def test_the_blocked_loop_equals_a_naive_one(name, two_sided):
    n, k = 4, 80  # several strips, and a band for each row
    weight, inputs, outputs = gaussian(n, k), correlated(k, 1), correlated(n, 5) if two_sided else torch.eye(n)
    grid = get_format(name).for_shape((n, k)).quantize(weight).grid
    rows, cols = (side.diag().argsort(descending=True).tolist() for side in (outputs, inputs))
    order = [row * k + col for row in rows for col in cols]
    expected = naive(weight, grid, torch.kron(damped(outputs), damped(inputs)), order)
    codes, _ = round_with_feedback(weight, grid, cost_of(inputs, n, outputs[None] if two_sided else None))
    assert torch.equal(grid.decode(codes), expected)
    assert not torch.equal(expected, grid.round(weight))


def test_the_cost_is_the_trace_and_solve_inverts():
    error, inputs, outputs = gaussian(24, 40), correlated(40, 1), correlated(12, 5)
    cost = cost_of(inputs, 24, outputs.expand(2, -1, -1))
    whole = torch.block_diag(damped(outputs), damped(outputs))
    trace = (whole @ error.double() @ damped(inputs) @ error.double().T).trace().item()
    assert cost(error) == pytest.approx(trace, rel=1e-4)
    assert cost.relative(error / 10, error) == pytest.approx(0.1)
    back = cost.inputs[0].solve(error).double() @ damped(inputs) * inputs.diag().median()
    torch.testing.assert_close(back.float(), error, atol=1e-3, rtol=0)


@pytest.mark.parametrize("two_sided", [False, True])
def test_the_shortcuts_to_the_cost_agree_with_it(two_sided):
    weight, outputs = gaussian(96, 80), torch.stack([correlated(24, 5), correlated(24, 7)]) if two_sided else None
    costs = [cost_of(correlated(80, seed), 48, outputs) for seed in (1, 9)]
    cost, grid = Cost([cost.inputs[0] for cost in costs], costs[0].outputs), get_format("lut3").quantize(weight).grid
    codes, nudged = round_with_feedback(weight, grid, cost)
    whole = cost(error := weight - grid.decode(codes))
    assert cost.of_misses(nudged - grid.decode(codes)) == pytest.approx(whole, rel=1e-4)
    assert whole / 10 < cost(error, limit=whole / 10) < whole == cost(error, limit=whole)


@every_format
def test_each_side_of_the_feedback_beats_the_one_before(format):
    weight, inputs, outputs = gaussian(64, 128), correlated(128, 1), correlated(64, 5)
    both = cost_of(inputs, 64, outputs[None])
    tries = [format.quantize(weight), *(gptq(weight, format, cost, 2) for cost in (cost_of(inputs, 64), both))]
    rounded, one_sided, two_sided = (both(weight - fitted.dequantize()) for fitted in tries)
    assert two_sided < 0.7 * one_sided
    assert one_sided < 0.7 * rounded


@every_format
def test_descent_ends_where_no_single_code_can_do_better(format):
    weight, cost = gaussian(4, 32), cost_of(correlated(32, 1), 4, correlated(4, 5)[None])
    start = format.for_shape((4, 32)).quantize(weight)
    fitted = descend(weight, start, cost, 100)
    error = cost(weight - fitted.dequantize())
    assert error < 0.9 * cost(weight - start.dequantize())
    for index, step in itertools.product(range(0, 128, 3), (-1, 1)):
        codes = fitted.codes.int()
        codes.view(-1)[index] = (codes.view(-1)[index] + step).clamp(0, fitted.grid.levels.shape[-1] - 1)
        assert not cost(weight - fitted.grid.decode(codes.byte())) < error * (1 - 1e-4)


def test_stacked_experts_are_each_fitted_to_their_own_inputs():
    weight, format, hessians = gaussian(32, 64), get_format("lut3"), [correlated(64, 1), correlated(64, 9)]
    costs = [cost_of(hessian, 16) for hessian in hessians]
    stacked = gptq(weight, format, Cost([cost.inputs[0] for cost in costs], costs[0].outputs), 1)
    apart = [gptq(rows, format, cost, 1).dequantize() for rows, cost in zip(weight.split(16), costs, strict=True)]
    assert torch.equal(stacked.dequantize(), torch.cat(apart))


ONE_TOKEN = gaussian(64, 1) @ gaussian(64, 1).T
SINGULAR = {
    "one token": ONE_TOKEN,
    "dead channels": correlated(64, 1) * (torch.arange(64) > 40) * (torch.arange(64) > 40)[:, None],
    "one huge token": ONE_TOKEN * 1e20 + correlated(64, 1),
    "indefinite": ONE_TOKEN.bfloat16().float(),
}


@pytest.mark.parametrize("name", ["lut3", "int4"])
@pytest.mark.parametrize("kind", SINGULAR)
@pytest.mark.parametrize("damping", [0, 0.05])
def test_a_singular_hessian_ends_no_worse_than_rounding(name, kind, damping):
    weight, format, hessian = gaussian(16, 64, seed=3), get_format(name), SINGULAR[kind]
    cost = cost_of(hessian, 16, damping=damping)
    fitted = gptq(weight, format, cost, 2)
    assert cost(weight - fitted.dequantize()) <= cost(weight - format.quantize(weight).dequantize())


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_useless_hessian_gives_rounding(value):
    weight, format, cost = gaussian(16, 64), get_format("lut3"), cost_of(torch.full((64, 64), float(value)), 16)
    assert torch.equal(gptq(weight, format, cost, 1).dequantize(), format.quantize(weight).dequantize())
    assert not cost.inputs[0].solve(weight).any()


def compare_kernel(device, n, k):
    """Without feedback the kernel must give the CPU's bits. With it, sums differ in order, so a near tie may flip."""
    from quantkit.kernels.gptq import round_strip

    for format in VARIANTS:
        weight = gaussian(n, k).bfloat16().float()
        weight[1] = 0
        grid = format.for_shape((n, k)).quantize(weight).grid
        inputs, rows = Curvature.of(correlated(k, 1)[None], 0.05), torch.arange(n).flip(0)
        for feedback, agreement in ((torch.eye(k), 1), (inputs.feedback[0], 0.9)):
            given = [weight[rows][:, inputs.order[0]].T.contiguous(), feedback, grid, rows, inputs.order[0]]
            expected = columns.round_columns(*given)
            given = [value if value is grid else value.to(device) for value in given]
            codes, errors, nudged = (t.cpu() for t in columns.in_strips(*given, given[0], round_strip, 128))
            assert (codes == expected[0]).float().mean() >= agreement, format
            back = inputs.order[0].argsort()
            assert torch.equal(grid.encode(nudged[back].T.flip(0)), codes[back].T.flip(0)), format
            assert torch.equal(errors[back].T.flip(0), weight - grid.decode(codes[back].T.flip(0))), format
            torch.testing.assert_close(nudged, given[0].cpu() + feedback.tril(-1) @ errors, atol=1e-4, rtol=0)


def test_the_kernel_matches_the_cpu_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = f"import runpy; runpy.run_path({__file__!r})['compare_kernel']('cpu', 3, 36)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_the_kernel_matches_the_cpu():
    compare_kernel("cuda", 77, 300)


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(("levels", "uniform"), [(8, False), (16, True)])
def test_the_kernel_compiles(capability, levels, uniform):
    triton = pytest.importorskip("triton")
    from quantkit.kernels import gptq as kernels

    constants = {"LEVELS": levels, "SLOTS": levels, "UNIFORM": uniform, "STRIP": kernels.STRIP, "ROWS": kernels.ROWS}
    types = ["*fp32"] * 3 + ["*u8"] + ["*fp32"] * 4 + ["*i64"] * 2 + ["i32"] * 9 + ["constexpr"] * 5
    signature = dict(zip(kernels.round_strip_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernels.round_strip_kernel, signature, constants)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    assert triton.compile(source, target, {"num_warps": 1, "enable_fp_fusion": False}).asm["cubin"]

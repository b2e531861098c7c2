"""The PTX instructions that the kernels use, as Gluon functions.

The kernels are written for one thread. Every value is a scalar, `thread()` tells threads apart, addresses are plain
integers and a register of two 16-bit floats is a uint32. No layout is inferred and no barrier is inserted, so
what runs is what is written.

LLVM does not know that a barrier or a shuffle needs the whole warp, and may copy one into both sides of a branch. So
before them, the lanes of a warp differ only by `when`, a predicate, and never by an `if` or a loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.core import builtin, debug_barrier

# Triton cannot read a `type` statement's alias in an annotation.
# ruff: disable[UP040]
Value: TypeAlias = gl.tensor  # a scalar of the kernel, or a Python number
Registers: TypeAlias = gl.tuple  # a tuple of them
# ruff: enable[UP040]
Emit = Callable[..., Any]

U32, I32, I64, F32 = gl.uint32, gl.int32, gl.int64, gl.float32


def _emit(
    semantic: Any,
    text: str,
    args: Sequence[Value],
    returns: Any = (),
    *,
    when: Value = None,
    pure: bool = False,
    updates: int = 0,
    zeroed: bool = True,
) -> Any:
    """`$0`... are the results, then `args`. The first `updates` arguments share their registers with the results."""
    types = returns if isinstance(returns, tuple) else (returns,)
    if when is not None:
        # Left unset, registers stay live back to where they were last set, which may be the kernel's start.
        zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(len(types))) if zeroed else ""
        text, args = f"{zeros}@${len(types) + len(args)} {text}", [*args, when]
    values = [semantic.to_tensor(arg) for arg in args]

    def letter(dtype: Any) -> str:
        return "f" if dtype == F32 else {1: "b", 32: "r", 64: "l"}[dtype.primitive_bitwidth]

    inputs = [str(i) if i < updates else letter(value.dtype) for i, value in enumerate(values)]
    if not types:  # LLVM wants a result, which takes the first number
        text = _renumber(text, len(values))
    constraints = ",".join([f"={'' if when is None else '&'}{letter(dtype)}" for dtype in types or (I32,)] + inputs)
    results = gl.inline_asm_elementwise(text, constraints, values, types or (I32,), pure, 1, _semantic=semantic)
    return gl.tuple(list(results)) if isinstance(returns, tuple) else results[0]


def _renumber(text: str, count: int) -> str:
    for i in reversed(range(count)):
        text = text.replace(f"${i}", f"${{{i + 1}}}")
    return text


def _list(start: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(start, start + count)) + "}"


def _types(registers: Registers) -> tuple[Any, ...]:
    return tuple(value.dtype for value in registers)


def _vector(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def _template(write: Callable[..., Any]) -> Any:
    """Make `write(emit, ...)`, which runs at compile time, callable from a kernel."""

    def call(*args: Any, _semantic: Any = None, **options: Any) -> Any:
        def plain(value: Any) -> Any:
            return value.value if isinstance(value, gl.constexpr) else value

        return write(partial(_emit, _semantic), *map(plain, args), **{k: plain(v) for k, v in options.items()})

    return builtin(call)


def _instruction(text: str, returns: Any = (), pure: bool = False) -> Any:
    return _template(lambda emit, *args, when=None: emit(text, args, returns, when=when, pure=pure))


def _half_instruction(text: str, returns: Any) -> Any:
    """One whose last argument is the 16-bit type, "bf16" or "f16", which stands for `HALF` in the text."""
    return _template(lambda emit, *args: emit(text.replace("HALF", args[-1]), args[:-1], returns, pure=True))


# Threads

thread = _instruction("mov.u32 $0, %tid.x;", I32, pure=True)
from_first_lane = _instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", I32)
from_lane = _instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", F32)
from_lane_xor = _instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", F32)
_elect = _instruction("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", I32)
sync_warp = _instruction("bar.warp.sync -1;")
sync_threads = _instruction("bar.sync $0, $1;")  # barrier, threads
sync_program = debug_barrier  # one that LLVM knows, and so never copies
pass_barrier = _instruction("bar.arrive $0, $1;")  # counts as `sync_threads`, but does not wait
take_registers = _template(lambda emit, count: emit(f"setmaxnreg.inc.sync.aligned.u32 {count};", []))
give_up_registers = _template(lambda emit, count: emit(f"setmaxnreg.dec.sync.aligned.u32 {count};", []))
# Both take whether the card lets kernels overlap. Without that there is nothing to do.
wait_for_previous_kernel = _template(lambda emit, overlaps: emit("griddepcontrol.wait;" * overlaps, []))
let_next_kernel_start = _template(lambda emit, overlaps: emit("griddepcontrol.launch_dependents;" * overlaps, []))


@gluon.jit
def warp_and_lane() -> Registers:
    """The shuffle tells the compiler that `warp` is uniform, which moves its arithmetic off the vector pipes."""
    return from_first_lane(thread() >> 5), thread() & 31


@gluon.jit
def sum_over_lanes(value: Value, LANES: gl.constexpr) -> Value:
    """In each group of this many neighbours."""
    for bit in gl.static_range(5):
        if 1 << bit < LANES:
            value += from_lane_xor(value, 1 << bit)
    return value


@gluon.jit
def one_lane() -> Value:
    return _elect() != 0


# Bits and pairs of 16-bit floats

permute = _instruction("prmt.b32 $0, $1, $2, $3;", U32, pure=True)  # each selector nibble picks one of eight bytes
mask_xor = _instruction("lop3.b32 $0, $1, $2, $3, 0x6A;", U32, pure=True)  # a & b ^ c
subtract = _instruction("sub.u32 $0, $1, $2;", U32, pure=True)  # opaque, so it is not rewritten as a mask
multiply_add = _instruction("mad.lo.s32 $0, $1, $2, $3;", I32, pure=True)  # likewise, not as a select
reciprocal = _instruction("rcp.approx.ftz.f32 $0, $1;", F32, pure=True)
low_twice = _instruction("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {l, l}; }", U32, pure=True)
high_twice = _instruction("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, h}; }", U32, pure=True)
fma2 = _half_instruction("fma.rn.HALFx2 $0, $1, $2, $3;", U32)
max2 = _half_instruction("max.HALFx2 $0, $1, $2;", U32)
to_pair = _half_instruction("cvt.rn.HALFx2.f32 $0, $2, $1;", U32)


@gluon.jit
def hidden_zero() -> Value:
    """One that no compiler can fold away. Every grid here has one dimension."""
    return (thread() * (gl.num_programs(1) - 1)).to(gl.uint32)


@gluon.jit
def mul2(a: Value, b: Value, HALF: gl.constexpr) -> Value:
    """Before Hopper, bf16 has no multiply but the fused one. Adding -0 changes nothing."""
    return fma2(a, b, 0x80008000, HALF)


@gluon.jit
def add2(a: Value, b: Value, HALF: gl.constexpr) -> Value:
    return fma2(b, 0x3F803F80 if HALF == "bf16" else 0x3C003C00, a, HALF)


@gluon.jit
def sub2(a: Value, b: Value, HALF: gl.constexpr) -> Value:
    return fma2(b, 0xBF80BF80 if HALF == "bf16" else 0xBC00BC00, a, HALF)


@_template
def from_pair(emit: Emit, pair: Value, half: str) -> Registers:
    """Two float32."""
    if half == "bf16":
        return emit("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;", [pair], (F32, F32), pure=True)
    return emit(
        "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }", [pair], (F32, F32), pure=True
    )


@gluon.jit
def sum_of_squares(pairs: Registers, HALF: gl.constexpr) -> Value:
    total = 0.0
    for i in gl.static_range(len(pairs)):
        a, b = from_pair(pairs[i], HALF)
        total += a * a + b * b
    return total


@gluon.jit
def rescale(pairs: Registers, factor: Value, gains: Registers, HALF: gl.constexpr) -> Registers:
    """`round(x * factor) * gain`: the end of an RMS norm, rounded where transformers rounds it."""
    result = ()
    for i in gl.static_range(len(pairs)):
        a, b = from_pair(pairs[i], HALF)
        result += (mul2(to_pair(a * factor, b * factor, HALF), gains[i], HALF),)
    return result


# Memory


@_template
def load(
    emit: Emit, space: str, address: Value, count: int, dtype: Any = U32, when: Value = None, zeroed: bool = True
) -> Registers:
    """`count` words. Where `when` is false they are zero if `zeroed`, and otherwise undefined."""
    text = f"ld.{space}{_vector(count)} {_list(0, count)}, [${count}];"
    return emit(text, [address], (dtype,) * count, when=when, zeroed=zeroed)


@_template
def store(emit: Emit, space: str, address: Value, words: Registers, when: Value = None) -> None:
    emit(f"st.{space}{_vector(len(words))} [$0], {_list(1, len(words))};", [address, *words], when=when)


load_byte = _instruction("ld.global.u8 $0, [$1];", I32)
load_matrices = _instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", (U32,) * 4)
copy_16_bytes = _instruction("cp.async.cg.shared.global [$0], [$1], 16;")
wait_for_copies = _instruction("cp.async.wait_all;")
set_flag = _instruction("st.release.gpu.global.b64 [$0], $1;")
wait_for_flags = _instruction(  # until every lane's has the value
    "{ .reg .pred p; .reg .b64 flag; AGAIN: ld.acquire.gpu.global.b64 flag, [$0]; setp.ne.b64 p, flag, $1;"
    " vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; }"
)
_shared_base = _instruction("mov.u32 $0, global_smem;", I32, pure=True)


@gluon.jit
def shared_memory(KILOBYTES: gl.constexpr) -> Value:
    """The address of the kernel's one allocation."""
    memory = gl.allocate_shared_memory(gl.int8, [KILOBYTES, 1024], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if thread() < 0:  # never, and ptxas knows it, but LLVM drops the symbol of memory that it sees no use of
        memory.index(0).store(gl.zeros([1024], gl.int8, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    return _shared_base()


# The tensor memory accelerator and its barriers

init_barrier = _instruction("mbarrier.init.shared.b64 [$0], $1;")  # barrier, arrivals a phase
publish_barriers = _instruction("fence.mbarrier_init.release.cluster;")
arrive = _instruction("mbarrier.arrive.shared.b64 _, [$0];")
arrive_times = _instruction("mbarrier.arrive.shared.b64 _, [$0], $1;")
expect_bytes = _instruction("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;")
arrive_after_copies = _instruction("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];")
# Takes the destination, source, bytes and barrier. The constant is the policy of leaving L2 first.
copy_bytes = _instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    " [$0], [$1], $2, [$3], 0x12F0000000000000;"
)
prefetch_bytes = _instruction("cp.async.bulk.prefetch.L2.global [$0], $1;")
prefetch_tensor_map = _instruction("prefetch.tensormap [$0];")
copy_box = _instruction(  # destination, tensor map, first two coordinates of four, barrier
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {$2, $3, 0, 0}], [$4];"
)
publish_stores = _instruction("fence.proxy.async.shared::cta;")
store_box = _instruction(  # source, tensor map, column, row
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0]; cp.async.bulk.commit_group;"
)
wait_for_box_reads = _instruction("cp.async.bulk.wait_group.read 0;")


has_passed = _instruction(
    "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [$1], $2; selp.b32 $0, 1, 0, p; }", I32
)


@_template
def wait_for_phase(emit: Emit, barrier: Value, parity: Value, can_sleep: bool = True, unless: Value = None) -> None:
    wait = "try_wait" if can_sleep else "test_wait"
    loop = f".reg .pred p; AGAIN: mbarrier.{wait}.parity.shared.b64 p, [$0], $1; @!p bra.uni AGAIN;"
    if unless is None:
        emit(f"{{ {loop} }}", [barrier, parity])
    else:
        emit(f"{{ @$2 bra.uni DONE; {loop} DONE: }}", [barrier, parity, unless])


@_template
def parameter_address(emit: Emit, kernel: str, index: int) -> Value:
    return emit(f"mov.b64 $0, {kernel}_param_{index}; cvta.param.u64 $0, $0;", [], I64, pure=True)


# Tensor cores. Of A (16 x 16), lane 4g + t holds rows g and g + 8 at columns 2t, 2t + 1, 2t + 8 and 2t + 9.
# Of each 16 x 8 block of sums it holds (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).


# For each operand type: the depth of one MMA, its types, and the scaling and transposing flags that wgmma wants.
_OPERANDS = {
    "bf16": (16, "f32.bf16.bf16", ", 1, 1, 0"),
    "f16": (16, "f32.f16.f16", ", 1, 1, 0"),
    "e4m3": (32, "f32.e4m3.e4m3", ", 1, 1"),
    "s8": (32, "s32.s8.s8", ""),
}


@_template
def zeros(emit: Emit, count: int, operand: str | None) -> Registers:
    """Empty sums for this operand type."""
    return gl.tuple([emit("mov.b32 $0, 0;", [], I32 if operand == "s8" else F32, pure=True)] * count)


@_template
def mma(emit: Emit, sums: Registers, a: Registers, b: Registers, operand: str) -> Registers:
    depth, types, _ = _OPERANDS[operand]
    registers = f"{_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(10, 4)}"
    return emit(
        f"mma.sync.aligned.m16n8k{depth}.row.col.{types}.{types[:3]} {registers};", [*a, *b, *sums], _types(sums)
    )


@_template
def wgmma(emit: Emit, sums: Registers, a: Registers, b: Value, operand: str) -> Registers:
    """Starts `sums += a @ b` across four warps. `b` describes 32 bytes of each token in shared memory."""
    (depth, types, flags), n = _OPERANDS[operand], len(sums)
    registers = f"{_list(0, n)}, {_list(2 * n, 4)}, ${2 * n + 4}"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * n}k{depth}.{types} {registers}, 1{flags};"
    return emit(text, [*sums, *a, b], _types(sums), updates=n)


@_template
def pin(emit: Emit, registers: Registers) -> Registers:
    """The same values, which the compiler may neither compute later nor read earlier than this point."""
    return emit("", registers, _types(registers), updates=len(registers))


begin_wgmmas = _instruction("wgmma.fence.sync.aligned;")
commit_wgmmas = _instruction("wgmma.commit_group.sync.aligned;")
wait_for_wgmmas = _template(lambda emit, pending: emit(f"wgmma.wait_group.sync.aligned {pending};", []))

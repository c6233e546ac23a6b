"""Every binary is one that the default choice or the tuner can pick."""

import dataclasses
import itertools

import pytest

from kernel_src.targets import TARGETS
from skinny_kernels.formats import TILED
from skinny_kernels.ops.attention import choice as attention
from skinny_kernels.ops.attention.rope import rotation_variant
from skinny_kernels.ops.bitserial.choice import choose_tiling
from skinny_kernels.ops.experts.choice import ExpertsProblem, choose_tiles
from skinny_kernels.ops.experts.route import chooser_variant
from skinny_kernels.ops.linear import choice as gemm
from skinny_kernels.ops.linear.problem import ROW_COUNTS
from skinny_kernels.ops.rows.choice import choose_rowwise
from skinny_kernels.ops.sampling.op import choose_kernels
from skinny_kernels.tools.samples import ALL_FORMATS, HALVES, plain_problem

from ..support import bare_gpu

UNITS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "sm_80": 108, "sm_90": 132}


def gemms(gpu):
    for format, m in itertools.product(ALL_FORMATS, ROW_COUNTS):
        plain = plain_problem(format, m, 4096, 4096, True)
        if gpu.manifest.select(dtype=plain.dtype, weight=plain.weight):
            forms = itertools.product((False, True), (None, "silu"))
            for p in (plain, *(plain._replace(parts=(2048, 2048), norm=norm, gate=gate) for norm, gate in forms)):
                yield from (way.variant for way in gemm.ways(gpu, p) if not isinstance(way, str))


def row_kernels(gpu):
    forms = [("norm", fp8, True, {"fp32_weight": wide}) for fp8 in (False, True) for wide in (False, True)]
    forms += [("norm", False, True, {"adds": True}), ("silu_mul", False, False, {})]
    forms += [(op, True, whole_rows, {}) for op in ("silu_mul", "quantize") for whole_rows in (False, True)]
    sizes = itertools.product(HALVES, (1, 64, 4096), [2**i for i in range(7, 17)], (False, True))
    for (op, fp8, whole_rows, more), (dtype, rows, width, aligned) in itertools.product(forms, sizes):
        if gpu.manifest.fp8 or not fp8:
            options = {"whole_rows": whole_rows, "aligned": aligned, **more}
            yield choose_rowwise(gpu, op, dtype, fp8, rows, width, **options)[0]


def others(gpu):
    """Attention, the bit-serial GEMM and the sampler; and the kernels that have one binary for each use."""
    for dtype, width in itertools.product(HALVES, (64, 128, 256, 512)):
        for way in attention.ways(gpu, attention.AttentionProblem(dtype, 1, 2, 4, width)):
            yield from (way.variant, way.merger(gpu.manifest))
    yield from (rotation_variant(gpu, dtype, width) for dtype in HALVES.values() for width in (64, 256))
    for sizes in itertools.product((1, 4, 16, 64), (256, 4096, 28672), (64, 512, 2048), (1, 2, 4, 8), (1, 2, 4, 8)):
        yield choose_tiling(gpu, *sizes).variant
    for samples in (False, True):
        yield from choose_kernels(gpu.manifest, samples, 32000)
    yield gpu.manifest.only("sum_splits")
    yield from (gpu.manifest.only("bitserial_pack", aligned=aligned) for aligned in (False, True))
    for kernel in (
        "gated_delta_step",
        "dequantize_packed",
        "dequantize_float4",
        *["dequantize"] * bool(gpu.manifest.fp8),
    ):
        yield from (gpu.manifest.only(kernel, dtype=dtype) for dtype in HALVES)


def experts(gpu):
    widths = [(2048, 768), (4096, 14336), (2048, 512), (1024, 256), (1280, 896), (2304, 896), (2880, 2880)]
    for dtype, rows, sizes, norm in itertools.product(HALVES, (1, 128, 512), widths, (False, True)):
        kinds = [(dtype, 0), *((name, size) for name, format in TILED.items() for size in format.group_sizes)]
        for kind in kinds + [("fp8", 128)] * bool(gpu.manifest.fp8):
            yield from choose_tiles(gpu, ExpertsProblem(dtype, rows, 8, 128, *sizes, norm, (kind, kind)))
    yield from (chooser_variant(gpu, 8), chooser_variant(gpu, 512), gpu.manifest.only("group_pairs"))
    yield from (gpu.manifest.only("sum_experts", dtype=dtype) for dtype in HALVES)


def never_picked(gpu):
    picked = {*gemms(gpu), *row_kernels(gpu), *experts(gpu), *others(gpu)}
    return [variant.name for variant in gpu.manifest.variants if variant not in picked]


@pytest.mark.parametrize("target", TARGETS)
def test_every_binary_can_be_picked(target):
    assert not never_picked(bare_gpu(target, UNITS[target]))


def test_a_binary_that_another_always_beats_is_found():
    gpu = bare_gpu("gfx90a", UNITS["gfx90a"])
    twin = dataclasses.replace(gpu.manifest.select(op="norm")[0], name="twin")
    gpu.manifest = dataclasses.replace(gpu.manifest, variants=(*gpu.manifest.variants, twin))
    assert never_picked(gpu) == ["twin"]

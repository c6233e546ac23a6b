"""The variants that each target gets. Sparse on purpose: sizes, strides and cheap options are run-time arguments."""

from collections.abc import Iterator

from .compiler import Variant
from .dequantize import dequantize
from .gemm import gemm_skinny, sum_splits
from .rowwise import rowwise
from .targets import Target


def catalogue(target: Target) -> list[Variant]:
    variants = [*_gemm(target), *_rowwise(target)]
    return [v for v in variants if target.fp8 or not (v.params.get("FP8") or v.params.get("WEIGHT") == "fp8")]


def _gemm(target: Target) -> Iterator[Variant]:
    formats = [("bf16", "bf16", "outer"), ("fp16", "fp16", "outer"), ("fp8", "fp8", "outer")]
    formats += [("bf16", "fp8", "blocks"), ("fp16", "fp8", "blocks"), ("fp8", "fp8", "blocks")]
    for dtype, weight, scales in formats:
        if target.backend == "cuda":
            tiles = [("direct", 8, 16, 8, 128, 2), ("staged", 16, 32, 4, 128, 4), ("staged", 64, 64, 4, 128, 4)]
        else:
            tiles = [("direct", 16, 16, 8, 128, 2), ("direct", 32, 32, 4, 128, 2), ("direct", 64, 32, 4, 128, 1)]
        for loop, block_m, block_n, warps, slice_bytes, depth in tiles:
            params = {"LOOP": loop, "DTYPE": dtype, "WEIGHT": weight, "SCALES": scales, "BLOCK_M": block_m}
            yield Variant(gemm_skinny, warps, params | {"BLOCK_N": block_n, "SLICE_BYTES": slice_bytes, "DEPTH": depth})
    for dtype in ("bf16", "fp16"):
        yield Variant(dequantize, 4, {"DTYPE": dtype, "WEIGHT": "fp8", "ROWS": 8, "BLOCK": 1024})
    yield Variant(sum_splits, 128 // target.warp_size, {"BLOCK_N": 128})


def _rowwise(target: Target) -> Iterator[Variant]:
    def variant(op: str, fp8: bool, span: str, block: int, threads: int, rows: int = 1, cluster: int = 1, aligned: bool = True) -> Variant:
        params = {"OP": op, "DTYPE": dtype, "FP8": fp8, "ROWS": rows, "BLOCK": block, "SPAN": span}
        return Variant(rowwise, threads // target.warp_size, params | {"CLUSTER": cluster, "ALIGNED": aligned})

    for dtype in ("bf16", "fp16"):
        for op, fp8 in (("silu_mul", False), ("silu_mul", True), ("quantize", True)):
            yield variant(op, fp8, "piece", 1024, 128)
            yield variant(op, fp8, "piece", 1024, 256, aligned=False)
        for op, fp8 in (("norm", False), ("norm", True), ("silu_mul", True), ("quantize", True)):
            yield variant(op, fp8, "row", 4096, 512)
            yield variant(op, fp8, "loop", 8192, 512)
            yield variant(op, fp8, "loop", 1024, 256, aligned=False)
            if target.clusters:
                yield variant(op, fp8, "row", 2048, 256, cluster=8)
        yield variant("norm", False, "row", 128, 128, rows=8)

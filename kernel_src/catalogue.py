"""The variants that each target gets. Sparse on purpose: sizes, strides and cheap options are run-time arguments."""

from collections.abc import Iterator

from .compiler import Variant
from .gemm_direct import gemm_direct
from .gemm_staged import gemm_staged
from .gemm_tiled import sum_splits
from .rowwise import rowwise
from .targets import Target


def catalogue(target: Target) -> list[Variant]:
    variants = [*_gemm(target), *_rowwise(target)]
    return [v for v in variants if target.fp8 or not (v.params.get("FP8") or v.params.get("DTYPE") == "fp8")]


def _gemm(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp8"):
        if target.backend == "cuda":
            direct = [(8, 16, 8, 128, 2)]
            for block_m, block_n in ((16, 16), (32, 32), (64, 64)):
                params = {"DTYPE": dtype, "BLOCK_M": block_m, "BLOCK_N": block_n, "SLICE_BYTES": 256, "DEPTH": 3}
                yield Variant(gemm_staged, 4, params)
        else:
            direct = [(16, 16, 8, 128, 2), (32, 32, 4, 128, 2), (64, 32, 4, 128, 1)]
        for block_m, block_n, warps, warp_bytes, depth in direct:
            params = {"DTYPE": dtype, "BLOCK_M": block_m, "BLOCK_N": block_n, "WARP_BYTES": warp_bytes, "DEPTH": depth}
            yield Variant(gemm_direct, warps, params)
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

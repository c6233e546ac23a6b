"""Each stock module beside a copy that `kernelize` has given our layer."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .common import Bench
from .features import Case, Feature, Size, randn


def _case(bench: Bench, s: Size, new_module: Callable[[], nn.Module], nbytes: int) -> Case:
    import kernels

    tree, backend = Path(bench.kernel.__file__).parents[2], "rocm" if torch.version.hip else bench.device.type
    mapping = {
        name: {backend: kernels.LocalLayerRepository(repo_path=tree, layer_name=name)}
        for name in ("Linear", "RMSNorm", "SwiGLUMLP")
    }

    def new_arguments() -> list[Any]:
        with bench.device:
            stock = new_module().bfloat16()
        ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            mode = kernels.Mode.INFERENCE | kernels.Mode.TORCH_COMPILE
            kernels.kernelize(bench.kernel.tag_layers(ours), mode=mode, device=backend)
        return [randn(bench, 1, s.rows, s.k), ours, stock]

    return Case(lambda x, ours, _: ours(x), [lambda x, _, stock: stock(x)], new_arguments, nbytes)


def _linear(bench: Bench, s: Size) -> Case:
    return _case(bench, s, lambda: nn.Linear(s.k, s.n), 2 * s.n * s.k)


def _norm(bench: Bench, s: Size) -> Case:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return _case(bench, s, lambda: LlamaRMSNorm(s.k), 2 * s.rows * s.k)


def _mlp(bench: Bench, s: Size) -> Case:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    config = LlamaConfig(hidden_size=s.k, intermediate_size=s.n)
    return _case(bench, s, lambda: LlamaMLP(config), 6 * s.n * s.k)


LAYERS: dict[str, Feature] = {"nn.Linear": _linear, "LlamaRMSNorm": _norm, "LlamaMLP": _mlp}

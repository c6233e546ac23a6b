"""Wrote `version-1/` and `version-1-fp8/`, which stand for what users have saved. Never write them again."""

from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import skinny_kernels as sk
from skinny_kernels.models.quantize.tiled_linear import TiledLinear

FOLDER, FP8_FOLDER = Path(__file__).parent / "version-1", Path(__file__).parent / "version-1-fp8"
# name -> bits, group size, whether it is act-order
LAYERS = {
    "model.layers.0.self_attn.q_proj": (8, 128, False),
    "model.layers.0.self_attn.k_proj": (7, 64, False),
    "model.layers.0.self_attn.v_proj": (6, 32, False),
    "model.layers.0.self_attn.o_proj": (5, 128, False),
    "model.layers.0.mlp.gate_proj": (1, 128, False),
    "model.layers.0.mlp.up_proj": (2, 128, False),
    "model.layers.0.mlp.down_proj": (3, 32, True),
    "model.layers.1.mlp.down_proj": (4, 64, False),
}
IN_FP8 = "model.layers.1.self_attn.q_proj"


def parts(name, n, k):
    """The integers, scales and zero points, and the order of the columns."""
    bits, size, act_order = LAYERS[name]
    random, groups = np.random.RandomState(bits), (n, -(-k // size))
    values = torch.tensor(random.randint(0, 2**bits, (n, k)))
    scale = torch.tensor(random.randint(1024, 2048, groups) / 2 ** (12 + bits))
    zero = torch.tensor(random.randint(0, 16 * 2**bits, groups) / 16)
    return values, scale, zero, torch.tensor(random.permutation(k)).int() if act_order else None


def fp8_weight(name, n, k):
    """Each row's largest value is 448 times a power of two, so FP8 holds it exactly."""
    random = np.random.RandomState(len(name))
    codes = torch.tensor(random.randint(-14, 15, (n, k)) * 32.0)
    codes[:, 0] = 448
    return codes * 2.0 ** torch.tensor(random.randint(-12, -8, (n, 1)))


def write_fp8():
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=1)).bfloat16()
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.copy_(fp8_weight(name, *module.weight.shape))
    sk.accelerate(model, weights="fp8")
    model.save_pretrained(FP8_FOLDER)
    (FP8_FOLDER / "generation_config.json").unlink()


if __name__ == "__main__":
    write_fp8()
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 136, "num_hidden_layers": 2, "head_dim": 24}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=1)).bfloat16()
    model.get_submodule(IN_FP8).weight.data.fill_(0.875)
    sk.accelerate(model, weights={IN_FP8: "fp8", **dict.fromkeys(LAYERS, "int8")})
    for name, (bits, size, _) in LAYERS.items():
        module = model.get_submodule(name)
        *integers, columns = parts(name, module.out_features, module.in_features)
        TiledLinear.convert(module, sk.QuantizedWeight.from_integers(*integers, f"int{bits}", group_size=size), columns)
    model.save_pretrained(FOLDER)
    (FOLDER / "generation_config.json").unlink()

"""SmolLM2's perplexity. `PYTHONPATH=torch-ext python -m tests.models.perplexity` prints the manual's table."""

import math
import pydoc_data.topics
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import skinny_kernels as sk
from skinny_kernels.formats import INTEGER_FORMATS, integer
from skinny_kernels.formats.float4 import FLOAT4
from skinny_kernels.formats.rounding import fit_groups

from ..conftest import SMOLLM2
from ..ops.test_rounding import min_max

TOPICS = ("assignment", "class", "comparisons", "exceptions", "execmodel", "function", "import", "objects")


@torch.no_grad()
def perplexity(model, topics=TOPICS):
    """On the first 256 tokens of some topics of Python's language reference."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    texts = [" ".join(pydoc_data.topics.topics[topic].split()) for topic in topics]
    rows = [tokenizer(text, return_tensors="pt").input_ids[:, :256].to(model.device) for text in texts]
    return math.exp(sum(model(row, labels=row).loss.item() for row in rows) / len(rows))


def rounded(weights, group_size=128, fit=fit_groups):
    """The stock model in fp32, with the real values of the weights that `accelerate` makes."""
    with mock.patch.object(integer, "fit_groups", fit):
        ours = sk.load(SMOLLM2, dtype=torch.bfloat16, weights=weights, group_size=group_size)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, use_kernels=False)
    for name in sk.accelerate(ours).quantised:
        model.get_submodule(name).weight.data = ours.get_submodule(name).operands()[0].dequantize()
    return model


if __name__ == "__main__":
    print(f"| None | {perplexity(rounded(None)):.2f} |")
    for format in reversed(INTEGER_FORMATS):
        models = (rounded(format, size, fit) for size in (128, 32) for fit in (fit_groups, min_max))
        print("|", format, "|", " | ".join(f"{perplexity(model):,.2f}" for model in models), "|", flush=True)
    for format in FLOAT4:
        print(f"| {format} | {perplexity(rounded(format)):.2f} |")

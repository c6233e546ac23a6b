"""A quantised layer's `weight` is never taken for a real one."""

import copy
import gc
import io
import operator
import weakref

import pytest
import torch
from accelerate import cpu_offload
from safetensors.torch import load as from_bytes
from safetensors.torch import save as to_bytes
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

import skinny_kernels as sk
from skinny_kernels.models.quantize.guard import plain

from .test_load import UP
from .test_quantize import assert_same_bits, snapshot
from .test_swap import logits, tiny

X = torch.ones(1, 32, dtype=torch.bfloat16)


@pytest.fixture(params=["fp8", "int4"])
def format(request):
    return request.param


def quantised_layer(format, device="cpu"):
    layer = nn.Linear(32, 16, dtype=torch.bfloat16, device=device)
    sk.accelerate(layer, weights=format)
    return layer


WRITES = {
    "copy_": lambda weight, real: weight.copy_(real),
    "data.copy_": lambda weight, real: weight.data.copy_(real),
    "detach().copy_": lambda weight, real: weight.detach().copy_(real, non_blocking=True),
    "a cast first": lambda weight, real: weight.data.copy_(real.to(weight.dtype)),
    "a slice": lambda weight, real: weight.data[:4].copy_(real[:4]),
    "a flat view": lambda weight, real: weight.view(-1).copy_(real.view(-1)),
    "a transpose": lambda weight, real: weight.transpose(0, 1).copy_(real.T),
    "a chunk": lambda weight, real: weight.chunk(2)[0].copy_(real[:8]),
    "[:] =": lambda weight, real: operator.setitem(weight, slice(None), real),
    "data =": lambda weight, real: setattr(weight, "data", real),
    "reordered": lambda weight, real: setattr(weight, "data", weight.data[torch.randperm(len(weight))]),
    "+=": lambda weight, real: operator.iadd(weight.data, real),
    "mul_": lambda weight, real: weight.mul_(2),
    "out=": lambda weight, real: torch.add(real, real, out=weight),
    "foreach": lambda weight, real: torch._foreach_copy_([weight], [real]),
    "torch.ops": lambda weight, real: torch.ops.aten.copy_.default(weight, real),
    "init.normal_": lambda weight, real: nn.init.normal_(weight),
    "init.zeros_": lambda weight, real: nn.init.zeros_(weight),
    "init.xavier_uniform_": lambda weight, real: nn.init.xavier_uniform_(weight),
    "training": lambda weight, real: weight.requires_grad_(),
}
WAYS_TO_IT = {
    "weight": lambda layer: layer.weight,
    "parameters": lambda layer: next(layer.parameters()),
    "state_dict": lambda layer: layer.state_dict()["weight"],
}


@pytest.mark.parametrize("way", WAYS_TO_IT)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(format, write, way):
    layer = quantised_layer(format)
    before = snapshot(layer)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"quantised weight.*16-bit model"):
        WRITES[write](WAYS_TO_IT[way](layer), torch.ones(16, 32, dtype=torch.bfloat16))
    assert_same_bits(snapshot(layer), before)


READS = {
    "float": lambda weight: weight.float(),
    "to": lambda weight: weight.to(torch.bfloat16),
    "a copy's cast": lambda weight: weight.data.detach().cpu().clone().T.half(),
    "to a tensor": lambda weight: weight.to(X),
    "type_as": lambda weight: X.type_as(weight),
    "F.linear": lambda weight: nn.functional.linear(X, weight),
    "@": lambda weight: X @ weight,
    "+": lambda weight: weight + 1,
    "norm": lambda weight: torch.linalg.norm(weight, dim=1),
    "cat": lambda weight: torch.cat([weight, weight]),
    "into a real one": lambda weight: torch.empty(weight.shape).copy_(weight),
    "tolist": lambda weight: weight[0].tolist(),
    "numpy": lambda weight: weight.numpy(),
}


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("read", READS)
def test_a_read_is_refused(format, read):
    with pytest.raises(RuntimeError, match=r"without its scales.*layer\.dequantize\(\)"):
        READS[read](quantised_layer(format).weight)


def test_dequantize_gives_what_the_layer_multiplies_by(gpu, format):
    layer = quantised_layer(format, gpu)
    layer.bias = None
    assert torch.equal(layer.dequantize(), layer(torch.eye(32, dtype=torch.bfloat16, device=gpu)).T)
    assert layer.half().dequantize().dtype == torch.float16


def test_the_weight_cannot_be_replaced(format):
    layer, other = quantised_layer(format), quantised_layer(format)
    before = snapshot(layer)
    for weight in (torch.ones(16, 32), torch.ones_like(layer.weight), other.weight):
        with pytest.raises(RuntimeError, match="would write a quantised weight"):
            layer.weight = nn.Parameter(weight, requires_grad=False)
    for write in ("copy_", "data ="):  # its codes belong to other scales
        with pytest.raises(RuntimeError, match="load_state_dict"):
            WRITES[write](layer.weight, other.weight.data)
    with pytest.raises(ValueError, match="quantise both models alike"):
        layer.load_state_dict({"weight": other.state_dict()["weight"]}, strict=False)
    with pytest.raises(RuntimeError, match="would write a quantised weight"):
        layer.reset_parameters()
    assert_same_bits(snapshot(layer), before)


def test_a_deleted_weight_is_not_replaced(format):
    layer, other = quantised_layer(format), quantised_layer(format)
    del layer.weight
    with pytest.raises(RuntimeError, match="would write a quantised weight"):
        layer.weight = other.weight


def test_a_copy_of_the_layer_may_share_its_weight(format):
    twin = copy.deepcopy(layer := quantised_layer(format))
    twin.weight = layer.weight
    assert twin.weight is layer.weight and torch.equal(twin(X), layer(X))


@pytest.mark.parametrize("method", [prune.Identity(), prune.L1Unstructured(0.5)], ids=["identity", "l1"])
def test_pruning_is_refused(format, method):
    layer = quantised_layer(format)
    before, result = snapshot(layer), layer(X)
    with pytest.raises(RuntimeError, match="16-bit model"):
        method.apply(layer, "weight", **vars(method))
    assert_same_bits(snapshot(layer), before)
    assert torch.equal(layer(X), result)


def test_functional_call_takes_only_codes(format):
    layer, other = quantised_layer(format), quantised_layer(format)
    assert torch.equal(functional_call(layer, other.state_dict(), X), other(X))
    for dtype in (torch.bfloat16, torch.int8):
        with pytest.raises((RuntimeError, ValueError), match=str(dtype)):
            functional_call(layer, {"weight": torch.ones(16, 32, dtype=dtype)}, X)


def test_an_input_in_the_weights_dtype_is_refused():
    layer = quantised_layer("fp8")
    with pytest.raises(TypeError, match="compute_dtype"):
        layer(X.to(layer.weight.dtype))


def test_a_16_bit_model_does_not_take_the_codes():
    sk.accelerate(model := tiny(), weights="fp8")
    with pytest.raises(RuntimeError, match="without its scales"):
        tiny().load_state_dict(model.state_dict(), strict=False)


def test_its_own_copies_may_go_back(gpu, format):
    """As code does that parks the parameters elsewhere for a while."""
    layer, x = quantised_layer(format, gpu).requires_grad_(False), X.to(gpu)
    result, inner, backup = layer(x), plain(layer.weight), layer.weight.detach().to("cpu", copy=True)
    layer.weight.data = backup.clone()
    layer.weight.data = layer.weight.data.to(gpu)
    assert plain(layer.weight) is inner and inner.data_ptr() == layer.weight.data_ptr()
    inner.view(torch.uint8).zero_()
    layer.weight.data.copy_(backup)
    assert torch.equal(layer(x), result)
    layer.load_state_dict(quantised_layer(format, gpu).state_dict())
    with pytest.raises(RuntimeError, match="would write"):
        layer.weight.data.copy_(backup)


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(layer, format):
    other = quantised_layer(format).to("meta")
    other.load_state_dict(layer.state_dict(), assign=True)
    return other


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: copy.deepcopy(layer),
        lambda layer, _: pickled(layer),
        lambda layer, _: layer.float().to("cpu", torch.bfloat16).requires_grad_(False).share_memory(),
        assigned,
    ],
    ids=["deepcopy", "pickle", "to", "assign"],
)
def test_the_guard_lasts(format, change):
    layer = quantised_layer(format)
    result, changed = layer(X), change(layer, format)
    assert torch.equal(changed(X), result) and "Parameter" in repr(changed.weight)
    with pytest.raises(RuntimeError, match="would write"):
        changed.weight.data.copy_(torch.ones(16, 32))


def test_a_state_dict_is_saved_as_ordinary_tensors(format):
    state = quantised_layer(format).state_dict()
    torch.save(state, file := io.BytesIO())
    for again in (torch.load(io.BytesIO(file.getvalue())), from_bytes(to_bytes(state)), copy.deepcopy(state)):
        assert_same_bits(again, state)
        assert {type(tensor) for tensor in again.values()} == {torch.Tensor}


def test_offloading_a_loaded_model(format):
    sk.accelerate(model := tiny(), weights=format)
    result = logits(model)
    cpu_offload(model, "cpu")
    tokens = torch.tensor([[5, 9, 2, 77, 31]])
    assert model.get_submodule(UP).weight.is_meta and torch.equal(model(tokens).logits.float(), result)


def test_a_vocabulary_with_a_quantised_head_is_not_resized(format):
    sk.accelerate(model := tiny(), weights={"lm_head": format})
    before = snapshot(model)
    assert model.resize_token_embeddings(128) is model.resize_token_embeddings() is model.get_input_embeddings()
    with pytest.raises(RuntimeError, match="16-bit model"):
        model.resize_token_embeddings(160)
    assert_same_bits(snapshot(model), before)


def test_a_vocabulary_with_a_16_bit_head_is_resized(format):
    sk.accelerate(model := tiny(), weights=format)
    result = logits(model)
    model.resize_token_embeddings(160)
    torch.testing.assert_close(logits(model)[..., :128], result)


def test_the_layers_hold_no_cycle(format):
    gc.collect()
    gc.disable()
    try:
        layer = quantised_layer(format)
        layer.to("cpu").load_state_dict(layer.state_dict())
        layer(X)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*layer.parameters(), *layer.buffers())]
        del layer
        assert [storage() for storage in storages] == [None] * 3
    finally:
        gc.enable()


def test_a_shared_config_is_left_alone(format, tmp_path):
    trainer = tiny()
    before, model = trainer.config.to_dict(), AutoModelForCausalLM.from_config(trainer.config, dtype=torch.bfloat16)
    sk.accelerate(model, weights=format)
    assert trainer.config.to_dict() == before and model.config.quantization_config
    assert model.model.config is model.config is model.model.layers[0].self_attn.config
    trainer.save_pretrained(tmp_path)
    assert_same_bits(snapshot(AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)), snapshot(trainer))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_the_report_names_every_matrix_that_stays(family):
    model = tiny(family, num_local_experts=4, num_experts=4, moe_intermediate_size=32, num_hidden_layers=1)
    matrices = {name.removesuffix(".weight") for name, tensor in model.named_parameters() if tensor.dim() > 1}
    matrices = {name for name in matrices if not name.endswith("_bias")}  # the experts' are stacked
    report = sk.accelerate(model, weights="int4")
    assert report.unquantised.keys() == matrices - report.quantised.keys()
    assert any("Router, not in an nn.Linear" in why for why in report.unquantised.values())

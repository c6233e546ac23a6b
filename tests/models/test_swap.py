"""`accelerate` and `restore`, on small random models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import skinny_kernels as sk
from skinny_kernels import layers

from ..support import paths

TOKENS = torch.tensor([[5, 9, 2, 77, 31]])


def with_layer_scalars(model):
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9)
    return model


def tiny(family="llama", device="cpu", dtype=torch.bfloat16, **more):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128, "head_dim": 16}
    config = AutoConfig.for_model(family, **sizes | more, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2 if parameter.dim() > 1 else 0.7)
    return with_layer_scalars(model).to(device)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float()


def ops_run(model):
    with sk.record_paths() as routes:
        logits(model)
    return {op: sum(n for route, n in routes.items() if route.op == op) for op, *_ in routes}


ALL_SWAPPED = {"rms_norm": 5, "linear": 15, "silu_mul": 2}


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("llama", ALL_SWAPPED),
        ("mistral", ALL_SWAPPED),
        ("qwen2", ALL_SWAPPED),
        ("qwen3", ALL_SWAPPED | {"rms_norm": 9}),
        ("granite", ALL_SWAPPED),
        ("phi3", ALL_SWAPPED | {"linear": 9}),
        ("olmo2", ALL_SWAPPED | {"rms_norm": 9}),
        ("gemma", {"rms_norm": 5, "linear": 15}),
        ("gemma2", {"rms_norm": 9, "linear": 15}),
        ("gemma3_text", {"rms_norm": 13, "linear": 15}),
    ],
)
def test_families(gpu, family, ops):
    model = tiny(family, gpu)
    exact, stock = logits(copy.deepcopy(model).float()), logits(model)
    before = {name: (t.data_ptr(), t.clone()) for name, t in model.state_dict().items()}
    sk.accelerate(model)
    assert ops_run(model) == ops
    assert (logits(model) - exact).norm() < 1.5 * (stock - exact).norm()
    after = model.state_dict()
    assert before.keys() == after.keys()
    assert all(at == after[name].data_ptr() and torch.equal(t, after[name]) for name, (at, t) in before.items())
    sk.restore(model)
    assert not ops_run(model) and torch.equal(logits(model), stock)


def test_the_report_says_what_was_left_and_why():
    model = tiny("gemma2")
    model.lm_head.forward = lambda x: x
    report = sk.accelerate(model)
    assert report.swapped["model.layers.0.mlp.up_proj"] == "Linear"
    assert "not SiLU" in report.left["model.layers.0.mlp"] and "replaced its forward" in report.left["lm_head"]
    assert all(
        text in str(report) for text in ("14 Linear", "9 GemmaRMSNorm", "Left 2 Gemma2MLP", "no kernels for cpu")
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_without_kernels_the_models_own_code_runs(dtype):
    model = tiny(dtype=dtype)
    stock = logits(model)
    assert sk.accelerate(model).swapped and not ops_run(model) and torch.equal(logits(model), stock)


def test_only_a_model_that_is_mostly_fp32_is_told_to_use_bf16(gpu):
    model = tiny(device=gpu)
    model.adapter = torch.nn.Linear(64, 4, device=gpu)
    assert "torch.float32" in (report := str(sk.accelerate(model))) and "Use bf16" not in report
    assert "Use bf16" in str(sk.accelerate(model.float()))


def test_a_pickle_opens_without_us():
    model = tiny()
    sk.accelerate(model)
    stored = pickle.dumps(model.model.layers[0].mlp)
    assert b"skinny_kernels" not in stored and pickle.loads(stored)(torch.ones(64, dtype=torch.bfloat16)).any()


def test_a_norm_with_gemmas_forward_but_other_maths_is_left():
    class CentredNorm(type(tiny("gemma").model.norm)):
        def _norm(self, x):
            return super()._norm(x - x.mean(-1, keepdim=True))

    assert "something else" in sk.accelerate(CentredNorm(8)).left[""]


def test_restore_leaves_no_trace_even_after_two_calls():
    model = tiny()
    before = [set(vars(module)) for module in model.modules()]
    assert sk.accelerate(model) == sk.accelerate(model)
    sk.restore(model)
    assert [set(vars(module)) for module in model.modules()] == before


def test_generate(gpu):
    model = tiny(device=gpu)
    sk.accelerate(model)
    with sk.record_paths() as routes:
        output = model.generate(TOKENS.to(gpu), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert output.shape == (1, 8) and paths(routes) == {"kernel"}


def test_a_weight_is_static_only_until_it_changes(gpu, monkeypatch):
    model, flags, seen = torch.nn.Linear(16, 8, dtype=torch.bfloat16, device=gpu), [], []
    monkeypatch.setattr(layers, "linear_plain", lambda *args: flags.append(args[8]) or F.linear(*args[:3]))
    x = torch.ones(16, dtype=torch.bfloat16, device=gpu)
    for change in (
        lambda: sk.accelerate(model),
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda: sk.accelerate(model),
        lambda: setattr(model.weight, "data", model.weight.data.clone()),
    ):
        change()
        model(x)
        seen.append(flags[-1])
    assert seen == [True, False, True, False]


def test_a_model_made_in_inference_mode(gpu):
    with torch.inference_mode():
        model = tiny(device=gpu)
        sk.accelerate(model)
        assert ops_run(model) == ALL_SWAPPED


def test_a_copy_uses_its_own_weights(gpu):
    model = tiny(device=gpu)
    sk.accelerate(model)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert not logits(twin).any() and logits(model).any() and ops_run(twin) == ALL_SWAPPED


def test_swaps_outlive_train_and_eval_on_a_model_loaded_with_kernels(tmp_path, on_references):
    tiny().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    sk.accelerate(model)
    model.train().eval()
    assert model.use_kernels and ops_run(model) == ALL_SWAPPED
    sk.restore(model)
    assert not ops_run(model.train().eval())


def test_training_gives_stock_gradients(on_references):
    model = tiny(dtype=torch.float32).train()
    gradients = []
    for prepare in (sk.restore, sk.accelerate):
        prepare(model)
        gradients.append(torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_autocast_and_mixed_dtypes_keep_their_own_code(on_references):
    model = tiny(dtype=torch.float32)
    norm, x = model.model.norm, torch.randn(2, 64, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        stock, stock_norm = logits(model), norm(x)
        sk.accelerate(model)
        assert (logits(model) - stock).norm() < 0.03 * stock.norm() and set(ops_run(model)) == {"silu_mul"}
    assert torch.equal(norm(x), stock_norm)


@pytest.mark.parametrize(
    ("family", "names"), [("llama", ("gate_proj", "act_fn")), ("phi3", ("gate_up_proj", "activation_fn"))]
)
def test_hooks_still_fire(family, names, on_references):
    model, fired = tiny(family, dtype=torch.float32), []
    stock, hooked = logits(model), [model.model.layers[0].mlp.get_submodule(name) for name in names]
    sk.accelerate(model)
    for module in hooked:
        module.register_forward_hook(lambda module, *_: fired.append(module))
    torch.testing.assert_close(logits(model), stock, rtol=1e-4, atol=1e-4)
    assert fired == hooked


def test_an_offloaded_model(tmp_path, on_references):
    resident = tiny()
    resident.save_pretrained(tmp_path / "model")
    places = {"model": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "disk"
    )
    stock = model(TOKENS).logits
    sk.accelerate(model)
    sk.accelerate(resident)
    with torch.no_grad(), sk.record_paths() as routes:
        assert torch.equal(model(TOKENS).logits, resident(TOKENS).logits)
    assert routes.total() == 2 * sum(ALL_SWAPPED.values())
    sk.restore(model)
    assert torch.equal(model(TOKENS).logits, stock)


@pytest.mark.slow
def test_compiled(gpu):
    torch.compiler.reset()
    model = tiny(device=gpu)
    sk.accelerate(model)
    eager = logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(model), eager) and ops_run(model) == ALL_SWAPPED

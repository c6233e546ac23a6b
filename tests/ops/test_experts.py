"""`route` and `experts`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DeepseekV3Config, GptOssConfig, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

import skinny_kernels as sk
from skinny_kernels.runtime import plans
from skinny_kernels.tools.experts_cases import choice_error, error, exact, make

from ..simulator.posing import pose_as
from ..support import bits, halves, laid_out, layouts, paths, randn

SMALL = 5, 2, 6, 64, 24


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.sampled_from([1, 2, 9, 40]),
    st.sampled_from([(1, 1), (2, 3), (3, 20)]),
    st.sampled_from([(8, 8), (72, 40), (600, 8), (8, 600)]),
    st.booleans(),
    layouts,
)
def test_against_fp64(device, guarded, dtype, rows, choice, widths, with_options, layout):
    arguments = make(device, dtype, (rows, *choice, *widths), with_options)
    for name in arguments.keys() & {
        "x",
        "indices",
        "shares",
        "norm_weight",
        "shared",
        "shared_gate",
        "residual",
        "down_bias",
    }:
        arguments[name] = laid_out(arguments[name], layout)
    assert error(arguments) <= 1


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.sampled_from(["fp8", "fp8-blocks", "int2", "int4", "int8", "mxfp4", "nvfp4"]),
    st.sampled_from([32, 128]),
    st.sampled_from([1, 2, 19]),
    st.sampled_from([(16, 16), (80, 48), (128, 64), (16, 656)]),
    st.booleans(),
)
def test_quantised_stacks_against_fp64(gpu, fp8, guarded, dtype, format, group_size, rows, widths, with_options):
    widths = (128, 192) if format == "fp8-blocks" else widths
    assert error(make(gpu, dtype, (rows, 2, 3, *widths), with_options, format, group_size)) <= 1


@pytest.mark.parametrize("format", ["fp8", "int3", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("inner", [32, 12])
def test_a_quantised_stack_means_its_real_values(gpu, fp8, may_fall_back, format, inner):
    """With 12, tiles hold rows of several experts, and no kernel can read them."""
    arguments = make(gpu, "bf16", (5, 2, 3, 64, inner))
    stack = sk.quantize_weight(arguments["gate_up"], format)
    assert torch.equal(stack.dequantize()[1], sk.quantize_weight(arguments["gate_up"][1], format).dequantize())
    expected = exact(arguments | {"gate_up": stack.dequantize()})
    with sk.record_paths() as routes:
        assert (sk.experts(**arguments | {"gate_up": stack}) - expected).norm() < 0.01 * expected.norm()
    assert paths(routes) == {"kernel" if inner == 32 else "fallback"}


def test_the_clamped_gate_is_gpt_osss(device):
    stock = GptOssExperts(GptOssConfig(hidden_size=64, intermediate_size=24, num_local_experts=6)).to(device)
    arguments = make(device, "bf16", SMALL, True)
    arguments["x"] *= 6
    own = {name: arguments[name] for name in ("x", "gate_up", "down", "indices", "shares", "gate_up_bias", "down_bias")}
    alternating = torch.arange(48, device=device).view(2, 24).T.flatten()
    stock.gate_up_proj.data, stock.down_proj.data = own["gate_up"][:, alternating].mT.float(), own["down"].mT.float()
    stock.gate_up_proj_bias.data = own["gate_up_bias"][:, alternating].float()
    stock.down_proj_bias.data = own["down_bias"].float()
    expected = GptOssExperts.forward.__wrapped__(stock, own["x"].float(), own["indices"], own["shares"])
    assert (sk.experts(**own, limit=7.0, slope=1.702, up_offset=1.0) - expected).norm() < 0.01 * expected.norm()


def test_a_stack_that_is_not_whole_is_refused(gpu):
    arguments = make(gpu, "bf16", (5, 2, 3, 64, 32), format="mxfp4")
    down = arguments["down"]
    for spoiled in (replace(down, data=down.data[1:]), replace(down, shape=(192, 32)), replace(down, format="nvfp4")):
        with pytest.raises(ValueError, match=r"^down "):
            sk.experts(**arguments | {"down": spoiled})
    with pytest.raises(ValueError, match=r"^weight is a stack"):
        sk.linear(arguments["x"], arguments["gate_up"])


@pytest.mark.parametrize("routing", ["one for all", "one each", "twice in a row"])
def test_extreme_routings(gpu, guarded, routing):
    arguments = make(gpu, "bf16", (64, 1 + (routing == "twice in a row"), 512, 16, 8))
    each = torch.arange(64, device=gpu)[:, None] * 8 + 7
    arguments["indices"][:] = 511 if routing == "one for all" else each
    assert error(arguments) <= 1


def test_a_stack_over_4_gib(real_gpu):
    arguments = make(real_gpu, "bf16", (3, 2, 2, 4096, 2048))
    expected = sk.experts(**arguments)
    for name in ("gate_up", "down"):
        stack = arguments[name].new_empty(260, *arguments[name].shape[1:])
        stack[-2:] = arguments[name]
        arguments[name] = stack
    assert stack.nbytes > 2**32 and torch.equal(
        sk.experts(**arguments | {"indices": arguments["indices"] + 258}), expected
    )


def test_experts_over_4_gib_apart(gpu):
    """The pages between them are never touched."""
    arguments = make(gpu, "bf16", (3, 2, 2, 64, 24))
    expected = sk.experts(**arguments)
    wide = arguments["down"].new_empty(2, 2**31 + 64 * 24)[:, : 64 * 24].unflatten(1, (64, 24))
    assert torch.equal(sk.experts(**arguments | {"down": wide.copy_(arguments["down"])}), expected)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("outside", [-1, 6, 2**32])
def test_an_index_outside_the_experts(device, guarded, rows, outside):
    arguments = make(device, "bf16", (rows, *SMALL[1:]))
    arguments["shares"][-1, 0] = 0
    expected = sk.experts(**arguments)
    arguments["indices"][-1, 0] = outside
    assert torch.equal(sk.experts(**arguments), expected)  # as expert parallelism marks another rank's
    arguments["shares"][-1, 0] = 0.5
    result = sk.experts(**arguments)
    assert result[-1].isnan().all() and torch.equal(result[:-1], expected[:-1])


def test_a_row_does_not_depend_on_the_others(gpu):
    arguments = make(gpu, "bf16", (20, 2, 3, 64, 24))
    before = sk.experts(**arguments)[-1]
    arguments["x"][:-1], arguments["indices"][:-1] = torch.nan, arguments["indices"][-1]
    assert torch.equal(bits(sk.experts(**arguments)[-1]), bits(before))


@pytest.mark.parametrize("order", ["reverse", 0])
def test_waves_may_run_in_any_order(order):
    with pose_as("gfx942", order=order):
        assert error(make(torch.device("cpu"), "bf16", (9, 4, 300, 16, 8), True)) <= 1


@pytest.mark.parametrize("shift", [0, 1])
def test_the_residual_may_hold_x(gpu, shift):
    arguments = make(gpu, "bf16", SMALL)
    both = torch.cat((arguments["x"], arguments["x"][:1]))
    expected = sk.experts(**arguments, residual=both[shift : shift + 5].clone())
    assert torch.equal(sk.experts(**arguments | {"x": both[:5]}, residual=both[shift : shift + 5]), expected)


@pytest.mark.parametrize("with_options", [False, True])
def test_the_workspace_is_held_to_the_cap(gpu, guarded, with_options):
    with plans.force(workspace=3000):
        assert error(make(gpu, "bf16", SMALL, with_options)) <= 1
    assert 0 < max(guarded) <= 3000


def test_weights_that_kernels_cannot_read_fall_back(gpu, may_fall_back):
    with sk.record_paths() as routes:
        assert error(make(gpu, "bf16", (2, 2, 3, 20, 12))) <= 1
    assert paths(routes) == {"fallback"}


def test_no_rows(device):
    arguments = make(device, "bf16", (0, *SMALL[1:]))
    indices, shares = sk.route(arguments["x"], arguments["gate_up"][:, 0], 2)
    assert sk.experts(**arguments | {"indices": indices, "shares": shares}).shape == (0, 64)


def test_the_meaning_is_transformers(device):
    config = Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=24, num_experts=6, num_experts_per_tok=2)
    arguments, router = make(device, "bf16", SMALL), Qwen3MoeTopKRouter(config).to(device, torch.bfloat16)
    router.weight.data.normal_(std=0.2).requires_grad_(False)
    _, shares, indices = router(arguments["x"])
    with torch.no_grad():
        chosen = sk.route(arguments["x"], router.weight, 2)
    assert torch.equal(chosen[0], indices) and torch.allclose(chosen[1], shares.float(), rtol=0.02)
    weights = {f"{name}_proj": arguments[name].float() for name in ("gate_up", "down")}
    stock = SimpleNamespace(num_experts=6, act_fn=torch.nn.SiLU(), **weights)
    expected = Qwen3MoeExperts.forward.__wrapped__(stock, arguments["x"].float(), *chosen)
    assert (sk.experts(*list(arguments.values())[:3], *chosen) - expected).norm() < 0.01 * expected.norm()


@torch.no_grad()
def test_groups_are_deepseeks(device):
    config = DeepseekV3Config(hidden_size=64, n_routed_experts=48, n_group=6, topk_group=2, num_experts_per_tok=5)
    router, x = DeepseekV3TopkRouter(config).to(device), randn(7, 64, device=device)
    router.weight.data, bias = randn(48, 64, device=device) / 8, router.e_score_correction_bias.normal_(std=0.1)
    _, shares, indices = router(x)
    options = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "groups": 6, "top_groups": 2}
    ours = sk.route(x, router.weight, 5, choice_bias=bias, **options)
    dense = [shares.new_zeros(7, 48).scatter(1, *chosen) for chosen in (ours, (indices, shares))]
    torch.testing.assert_close(*dense, atol=1e-4, rtol=1e-4)


@given(st.sampled_from([1, 8, 100, 129, 512]), halves, layouts, st.sampled_from(["softmax", "sigmoid"]), st.booleans())
def test_ties_go_to_the_lowest_index(device, guarded, count, dtype, layout, scoring, renormalize):
    logits = laid_out(randn(2, 3, count, dtype=dtype, device=device).round(), layout)
    assert choice_error(logits, None, min(count, 10), scoring, renormalize, 1.5, 1, 1) <= 1


def test_ties_choose_what_torch_does_on_a_gpu(real_gpu):
    logits = randn(64, 128, device=real_gpu).round()
    indices, _ = sk.route(logits, torch.eye(128).to(logits), 8)
    assert torch.equal(indices.sort().values, logits.float().softmax(-1).topk(8).indices.sort().values)


def test_logits_that_are_not_finite_give_distinct_experts(gpu):
    x = torch.tensor([[torch.nan] * 8, [-torch.inf] * 8, [1.0] * 8]).to(gpu, torch.bfloat16)
    indices, shares = sk.route(x, torch.ones_like(x[:1]).repeat(6, 1), 3)
    assert indices.tolist() == [[0, 1, 2]] * 3 and shares[:2].isnan().all() and shares[2].isfinite().all()


def mixture(x, router, gate_up, down, residual):
    chosen = sk.route(x, router, 2, renormalize=True)
    return sk.experts(x, gate_up, down, *chosen), sk.experts(x, gate_up, down, *chosen, residual=residual)


def mixture_inputs(device, rows, format=None):
    x, gate_up, down = list(make(device, "bf16", (rows, 2, 6, 64, 32)).values())[:3]
    return x, gate_up[:, 0].clone(), gate_up, sk.quantize_weight(down, format) if format else down, x.clone()


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_compiled_equals_eager(gpu, format):
    torch.compiler.reset()
    compiled = torch.compile(mixture, fullgraph=True, backend="inductor" if gpu.type == "cuda" else "aot_eager")
    for rows in (1, 5, 7):
        assert all(map(torch.equal, *(each(*mixture_inputs(gpu, rows, format)) for each in (compiled, mixture))))


def test_gradients_of_a_block_in_place(gpu, may_fall_back):
    x, router, gate_up, down, _ = mixture_inputs(gpu, 5)
    hidden = x.requires_grad_() + 0
    chosen = sk.route(hidden, router.requires_grad_(), 2)
    sk.experts(
        hidden, gate_up, down, *chosen, shared=hidden, shared_gate=hidden[:, :1], residual=hidden
    ).sum().backward()
    assert x.grad.any() and router.grad.any()


def test_gradients(gpu, may_fall_back):
    *trained, residual = mixture_inputs(gpu, 5)
    sum(mixture(*(tensor.requires_grad_() for tensor in trained), residual)).square().sum().backward()
    assert all(tensor.grad.any() for tensor in trained)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("gate_up", lambda t: t.mT),
        ("down", lambda t: t[0]),
        ("down", lambda t: t.float()),
        ("indices", lambda t: t.int()),
        ("indices", lambda t: t[1:]),
        ("shares", lambda t: t[:, :1]),
        ("shared_gate", lambda t: t[:, 0]),
        ("down_bias", lambda t: t[0]),
        ("limit", lambda t: "7"),
        ("activation", lambda t: "relu"),
        ("residual", lambda t: t[:1].expand(t.shape)),
    ],
)
def test_errors_name_the_argument(gpu, name, spoil):
    arguments = make(gpu, "bf16", SMALL, True)
    before = arguments["residual"].clone()
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sk.experts(**arguments | {name: spoil(arguments.get(name))})
    assert torch.equal(arguments["residual"], before)


@pytest.mark.parametrize("options", [{"top_k": 7}, {"groups": 4}, {"top_groups": 2}, {"scoring": "tanh"}], ids=str)
def test_the_routers_errors_do_too(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        sk.route(torch.ones(1, 8), torch.ones(6, 8), **{"top_k": 2} | options)

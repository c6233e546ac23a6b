import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

import skinny_kernels as sk
from skinny_kernels.ops.attention import op as attention_op
from skinny_kernels.ops.attention.rope import rotate_heads
from skinny_kernels.runtime import plans
from skinny_kernels.tools.samples import Attention

from ..simulator.posing import pose_as
from ..support import bits, laid_out, layouts, paths

NAMES = ("q", "k", "v", "key_cache", "value_cache", "cos", "sin")
OPTIONS = ("position", "mask", "window", "q_norm", "k_norm", "scale", "offset", "soft_cap", "v_norm", "sinks", "gate")


def make(device, slots=40, options=True, dtype="bf16"):
    return Attention.make(device, dtype, (2, 3, 2, slots, 64, 48), options)


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.integers(1, 3),
    st.sampled_from([1, 3, 8, 17]),
    st.integers(1, 2),
    st.sampled_from([1, 2, 17, 128, 129, 385, 1100]),
    st.sampled_from(
        [(16, 16), (64, 64), (96, 96), (128, 96), (128, 128), (192, 0), (256, 64), (256, 256), (400, 16), (512, 512)]
    ),
    st.sets(st.sampled_from(OPTIONS)),
    layouts,
    st.booleans(),
)
def test_against_fp64(device, guarded, dtype, batch, group, groups, slots, widths, options, layout, slots_first):
    case = Attention.make(device, dtype, (batch, group, groups, slots, *widths), True)
    case.options["soft_cap"] = 3.0
    case.options = {name: case.options[name] for name in options}
    for i in (0, 1, 2, 5, 6):
        case.tensors[i] = laid_out(case.tensors[i], layout)
    for i in (3, 4):
        cache = laid_out(case.tensors[i], "dense")
        case.tensors[i] = laid_out(cache.transpose(1, 2), "padded").transpose(1, 2) if slots_first else cache
    assert case.error(sk.decode_attention) <= 1


def in_a_larger_cache(case, before, after):
    """The first sequence's cache gains older slots and spare room. The others also get new positions and queries."""
    tensors, options, pad = [t.clone() for t in case.tensors], dict(case.options), torch.nn.functional.pad
    batch, _, slots, _ = tensors[3].shape
    tensors[3:5] = [pad(cache, (0, 0, before, after), value=torch.nan) for cache in tensors[3:5]]
    tensors[0][1:].neg_()
    positions = torch.randint(before + slots + after, (batch,))
    positions[0] = before + slots - 1
    mask = pad(options["mask"], (before, after), value=True)
    return tensors, options | {"position": positions.to(mask.device), "mask": mask}


def assert_same_bits_in_a_larger_cache(case, older, spare):
    seen = case.tensors[3].shape[2]
    tight = sk.decode_attention(*case.tensors, **case.options | {"position": None, "window": None})[0]
    assert tight.isfinite().all()
    for before, window in ((0, None), (older, seen)):
        tensors, options = in_a_larger_cache(case, before, spare)
        assert torch.equal(bits(sk.decode_attention(*tensors, **options | {"window": window})[0]), bits(tight))
    return tight


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.sampled_from([(1, 1, 1), (2, 3, 2), (1, 17, 1)]),
    st.sampled_from([64, 128, 256, 512]),
    st.sampled_from([1, 2, 128, 129, 130, 257, 385, 386, 513, 900]),
    st.sampled_from([0, 1, 77, 600]),
    st.sampled_from([1, 130, 700, 5000]),
)
def test_bits_depend_on_the_visible_slots_alone(gpu, guarded, dtype, heads, width, seen, older, spare):
    assert_same_bits_in_a_larger_cache(Attention.make(gpu, dtype, (*heads, seen, width, width), True), older, spare)


@given(
    st.sampled_from([1, 3, 8, 12, 16, 33]),
    st.sampled_from([64, 128, 256]),
    st.integers(1, 9000),
    st.integers(0, 9000),
    st.sampled_from(["", "0", "1"]),
)
def test_the_same_for_large_grids_and_under_a_workspace_cap(real_gpu, monkeypatch, batch, width, seen, spare, cap):
    monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", cap)
    plans.plans.clear()
    case = Attention.make(real_gpu, "bf16", (batch, 4, 8, seen, width, width), True)
    assert_same_bits_in_a_larger_cache(case, spare // 3, spare)


def attend(call):
    return sk.decode_attention(*call[:7], **{name: getattr(call, name) for name in call._fields[7:]})


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.sampled_from([(1, 4, 1), (2, 3, 2)]),
    st.sampled_from([(64, 48), (128, 128), (256, 0)]),
    st.sampled_from([(1, 9), (2, 2), (3, 40), (8, 390)]),
    st.sets(st.sampled_from(OPTIONS)),
    layouts,
)
def test_several_tokens_have_the_bits_of_a_call_each(gpu, guarded, dtype, heads, widths, sizes, options, layout):
    """390 slots are split for the last tokens, and not for the first."""
    tokens, slots = sizes
    case = Attention.make(gpu, dtype, (*heads, slots, *widths), True)
    case.options["soft_cap"] = 3.0
    case.options = {name: case.options[name] for name in options}
    call = case.with_tokens(tokens).changed(lambda tensor: laid_out(tensor, layout))
    first = call.position if "position" in options else torch.tensor([slots - tokens], device=gpu)
    apart = call._replace(key_cache=call.key_cache.clone(), value_cache=call.value_cache.clone())
    expected = [attend(apart.changed(lambda t, i=i: t[:, i])._replace(position=first + i)) for i in range(tokens)]
    result = attend(call)
    torch.testing.assert_close(result, torch.stack(expected, 1), rtol=0, atol=0, equal_nan=True)
    assert all(torch.equal(bits(ours), bits(theirs)) for ours, theirs in zip(call[3:5], apart[3:5], strict=True))


def test_several_tokens_keep_their_bits_where_their_workspace_would_pass_the_cap(gpu, guarded, monkeypatch):
    call = Attention.make(gpu, "bf16", (1, 4, 1, 600, 64, 64), False).with_tokens(3)
    expected, sizes = attend(call), sorted(guarded)
    monkeypatch.setattr(attention_op, "workspace_cap", lambda: sizes[-1] - 1)
    plans.plans.clear()
    guarded.clear()
    assert torch.equal(bits(attend(call)), bits(expected)) and max(guarded) < sizes[-1]


def test_several_tokens_compile_and_have_gradients(gpu, may_fall_back):
    call = make(gpu, options=False).with_tokens(3)
    expected = attend(call)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(call), expected)
    call.q.requires_grad_()
    (result := attend(call)).sum().backward()
    torch.testing.assert_close(result, expected, atol=0.03, rtol=0.03)
    assert call.q.grad.abs().sum((0, 2, 3)).all()


@pytest.mark.parametrize(("name", "tokens"), [("q", 0), ("k", 2), ("sin", 1)])
def test_a_wrong_number_of_tokens_is_named(name, tokens):
    call = make("cpu").with_tokens(3)
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        attend(call._replace(**{name: getattr(call, name)[:, :tokens]}))


def test_spare_room_keeps_the_sign_of_zero(gpu):
    case = Attention.make(gpu, "bf16", (1, 1, 1, 9, 64, 64), True)
    case.tensors[4].zero_()
    case.tensors[2].fill_(-(2.0**-133))  # the least bf16, of which the result is a small share
    case.options["scale"] = 0.0
    tight = assert_same_bits_in_a_larger_cache(case, 0, 900)
    assert not tight.any() and tight.signbit().all()


@given(
    st.sampled_from(["bf16", "fp16"]),
    st.sampled_from([(16, 16), (96, 0), (256, 64), (512, 512)]),
    layouts,
    st.booleans(),
)
def test_a_prompt_gets_the_keys_of_a_step(gpu, guarded, dtype, widths, layout, has_norm):
    case = Attention.make(gpu, dtype, (3, 1, 7, 1, *widths), True)
    _, k, _, keys, _, cos, sin = case.tensors
    options = {name: case.options[name] for name in ("eps", "offset")}
    weight = case.options["k_norm"] if has_norm else None
    sk.decode_attention(*case.tensors, k_norm=weight, **options)
    result = rotate_heads(laid_out(k[None], layout), cos[None], sin[None], weight, *options.values())
    torch.testing.assert_close(result[0], keys[:, :, 0], rtol=torch.finfo(k.dtype).eps, atol=1e-5)


def test_a_gate_that_alternates_with_q_is_not_copied(gpu, guarded):
    case = make(gpu)
    case.tensors[0], case.options["gate"] = torch.stack((case.tensors[0], case.options["gate"]), 2).unbind(2)
    with mock.patch("skinny_kernels.runtime.register.dense_copy", None):
        assert case.error(sk.decode_attention) <= 1


@pytest.mark.parametrize("slots", [40, 900])
def test_sinks_at_their_limits(device, slots):
    case = make(device, slots)
    case.options["sinks"][:2] = torch.tensor([-torch.inf, 3e4])
    result = sk.decode_attention(*case.tensors, **case.options)
    assert torch.equal(result[:, 0], sk.decode_attention(*case.tensors, **case.options | {"sinks": None})[:, 0])
    assert not result[:, 1].any()


def test_fp32_norm_weights(gpu, may_fall_back):
    case = make(gpu)
    case.options["k_norm"] = case.options["k_norm"].float() * 1.003
    assert case.error(sk.decode_attention) <= 1


def test_the_meaning_is_transformers(device):
    case = make(device)
    (q, k, v, keys, values, cos, sin), o = [t.double() for t in case.tensors], case.options
    result = sk.decode_attention(*case.tensors, **o)
    weights = (o[name].double() + o["offset"] for name in ("q_norm", "k_norm"))
    q, k = (torch.nn.functional.rms_norm(t, (64,), next(weights), o["eps"]) for t in (q, k))
    v = torch.nn.functional.rms_norm(v, (64,), None, o["eps"])
    q, k = apply_rotary_pos_emb(q[:, :, None], k[:, :, None], cos[:, None], sin[:, None])
    for b, position in enumerate(o["position"].tolist()):
        earlier = [s for s in range(position) if o["mask"][b, s] and position - s < o["window"]]
        seen = torch.cat((keys[b, :, earlier], k[b]), 1), torch.cat((values[b, :, earlier], v[b, :, None]), 1)
        layer = SimpleNamespace(sinks=o["sinks"].double(), num_key_value_groups=3, training=False)
        exact, _ = eager_attention_forward(layer, q[b, None], seen[0][None], seen[1][None], None, scaling=o["scale"])
        exact = exact[0, 0] * o["gate"][b].double().sigmoid()
        assert (result[b] - exact).norm() < 0.01 * exact.norm()
        assert (case.tensors[3][b, :, position] - k[b, :, 0]).norm() < 0.005 * k[b].norm()


@pytest.mark.parametrize("slots", [40, 900])
def test_later_slots_are_not_read(device, slots):
    clean, dirty = make(device, slots), make(device, slots)
    for cache in dirty.tensors[3:5]:
        cache[1, :, dirty.options["position"][1] :] = torch.nan
    assert torch.equal(*(sk.decode_attention(*case.tensors, **case.options) for case in (clean, dirty)))


@pytest.mark.parametrize("slots", [40, 900])
@pytest.mark.parametrize("outside", [-1, 900, 2**32])
def test_a_position_outside_the_cache(device, slots, outside):
    case = make(device, slots)
    before = [cache.clone() for cache in case.tensors[3:5]]
    case.options["position"][1] = outside
    result = sk.decode_attention(*case.tensors, **case.options)
    assert result[0].isfinite().all() and result[1].isnan().all()
    assert all(torch.equal(cache[1], old[1]) for cache, old in zip(case.tensors[3:5], before, strict=True))


@pytest.mark.parametrize("cache", ["key_cache", "value_cache"])
@pytest.mark.parametrize(("name", "group"), [("q", 1), ("k", 17), ("v", 17), ("gate", 1)])
def test_an_input_may_be_in_the_new_slot(gpu, name, group, cache):
    cases = (Attention.make(gpu, "bf16", (1, group, 1, 500, 64, 64), True) for _ in range(2))
    apart, inside = (dict(zip(NAMES, case.tensors, strict=True)) | case.options for case in cases)
    inside[name] = inside[cache][:, :, -1].copy_(inside[name])
    with pose_as("gfx942", order=0) if gpu.type == "cpu" else contextlib.nullcontext():  # one block after another
        assert torch.equal(sk.decode_attention(**inside), sk.decode_attention(**apart))


def test_the_workspace_is_held_to_the_cap(gpu, guarded, monkeypatch):
    monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", "0")
    assert make(gpu, 900).error(sk.decode_attention) <= 1 and guarded == [2 * 6 * 64 * 2]


@pytest.mark.parametrize("widths", [(528, 64), (64, 10)])
def test_other_widths_fall_back(gpu, may_fall_back, widths):
    with sk.record_paths() as routes:
        assert Attention.make(gpu, "bf16", (1, 2, 1, 9, *widths), True).error(sk.decode_attention) <= 1
    assert paths(routes) == {"fallback"}


def test_no_rope(device):
    assert Attention.make(device, "bf16", (2, 3, 2, 9, 64, 0), False).error(sk.decode_attention) <= 1


def test_no_sequences(device):
    assert sk.decode_attention(*(t[:0] for t in make(device).tensors)).shape == (0, 6, 64)


@pytest.mark.slow
def test_compiled_equals_eager(gpu):
    torch.compiler.reset()
    compiled = torch.compile(
        sk.decode_attention, fullgraph=True, backend="inductor" if gpu.type == "cuda" else "aot_eager"
    )
    for slots in (40, 500):
        a, b = make(gpu, slots), make(gpu, slots)
        assert torch.equal(bits(compiled(*a.tensors, **a.options)), bits(sk.decode_attention(*b.tensors, **b.options)))
        assert all(map(torch.equal, a.tensors, b.tensors))


def test_gradients(gpu, may_fall_back):
    case = make(gpu)
    for tensor in case.tensors[:3]:
        tensor.requires_grad_()
    sk.decode_attention(*case.tensors, **case.options).sum().backward()
    assert all(tensor.grad.any() for tensor in case.tensors[:3])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda t: t[0]),
        ("k", lambda t: t[:, :1]),
        ("v", lambda t: t.float()),
        ("key_cache", lambda t: t[:, :, :0]),
        ("value_cache", lambda t: t[:, :, :1].expand(t.shape)),
        ("cos", lambda t: t[:, :7]),
        ("sin", lambda t: t[:1]),
        ("position", lambda t: t.int()),
        ("mask", lambda t: t[:, 1:]),
        ("window", lambda t: 0),
        ("soft_cap", lambda t: 0.0),
        ("k_norm", lambda t: t[:8]),
        ("sinks", lambda t: t[:2]),
        ("gate", lambda t: t.float()),
        ("v_norm", lambda t: torch.ones(64)),
        ("offset", lambda t: None),
        ("scale", lambda t: 1e40),
        ("eps", lambda t: None),
    ],
)
def test_errors_name_the_argument(gpu, name, spoil):
    case = make(gpu)
    arguments = dict(zip(NAMES, case.tensors, strict=True)) | case.options
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sk.decode_attention(**arguments | {name: spoil(arguments.get(name))})
    assert all(map(torch.equal, case.tensors, make(gpu).tensors))

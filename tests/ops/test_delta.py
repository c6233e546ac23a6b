import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels.tools.delta_cases import error, make

from ..simulator.posing import pose_as
from ..support import bits, laid_out, layouts, paths

NAMES = ("qkv", "z", "a", "b", "conv_state", "state", "conv_weight", "a_log", "dt_bias", "norm_weight")
SMALL = 2, 2, 2, 32, 16
few, widths = st.integers(1, 3), st.sampled_from([16, 48, 128])


@given(st.sampled_from(["bf16", "fp16"]), st.tuples(few, few, few, widths, widths), layouts, layouts)
def test_against_fp64(device, guarded, dtype, sizes, inputs, states):
    tensors = make(device, dtype, sizes)
    assert error([laid_out(tensor, states if i in (4, 5) else inputs) for i, tensor in enumerate(tensors)]) <= 1


@given(st.tuples(few, few, few, widths, widths), st.integers(0, 6), st.none() | st.integers(-1, 7), layouts)
def test_several_tokens(device, guarded, sizes, tokens, length, layout):
    tensors = make(device, "bf16", sizes, tokens=tokens)
    if tokens:
        assert error([laid_out(tensor, layout) for tensor in tensors], length) <= 1
    else:
        assert sk.gated_delta_step(*tensors).shape == tensors[1].shape


def test_tokens_have_the_same_bits_together_as_alone(gpu):
    together, alone = (make(gpu, "bf16", SMALL, tokens=5) for _ in range(2))
    steps = [sk.gated_delta_step(*(tensor[:, i] for tensor in alone[:4]), *alone[4:]) for i in range(5)]
    assert torch.equal(sk.gated_delta_step(*together), torch.stack(steps, 1)) and all(map(torch.equal, together, alone))


def test_a_published_shape(real_gpu):
    assert error(make(real_gpu, "bf16", (33, 16, 3, 128, 128))) <= 1


@pytest.mark.parametrize("a", [-100, 30, 100])
def test_a_state_may_stay_or_vanish(gpu, a):
    tensors = make(gpu, "bf16", SMALL)
    tensors[2].fill_(a)
    assert error(tensors) <= 1


def test_a_sequence_does_not_depend_on_the_others(gpu):
    both, alone = make(gpu, "bf16", SMALL), make(gpu, "bf16", SMALL)
    both[0][0] = both[5][0] = torch.nan
    alone[:6] = [tensor[1:] for tensor in alone[:6]]
    assert torch.equal(bits(sk.gated_delta_step(*both)[1:]), bits(sk.gated_delta_step(*alone)))


@pytest.mark.parametrize("order", ["reverse", 0])
def test_waves_may_run_in_any_order(order):
    with pose_as("gfx942", order=order):
        assert error(make(torch.device("cpu"), "bf16", (1, 2, 2, 128, 128))) <= 1


def test_qkv_may_be_in_the_history(gpu):
    tensors = make(gpu, "bf16", SMALL)
    tensors[0] = tensors[4].flatten(1)[:, : tensors[0].shape[1]]
    assert error(tensors) <= 1


@pytest.mark.parametrize(("sizes", "taps"), [((1, 1, 1, 256, 16), 4), ((1, 1, 1, 16, 24), 4), (SMALL, 2)])
def test_other_sizes_fall_back(gpu, may_fall_back, sizes, taps):
    with sk.record_paths() as routes:
        assert error(make(gpu, "bf16", sizes, taps)) <= 1
    assert paths(routes) == {"fallback"}


def test_no_sequences(gpu):
    assert sk.gated_delta_step(*make(gpu, "bf16", (0, *SMALL[1:]))).shape == (0, 64)


@pytest.mark.slow
def test_compiled_equals_eager(gpu):
    torch.compiler.reset()
    backend = "inductor" if gpu.type == "cuda" else "aot_eager"
    compiled, a, b = (
        torch.compile(sk.gated_delta_step, fullgraph=True, backend=backend),
        *(make(gpu, "bf16", SMALL) for _ in range(2)),
    )
    assert torch.equal(compiled(*a), sk.gated_delta_step(*b)) and all(map(torch.equal, a, b))


def test_gradients(gpu, may_fall_back):
    tensors = make(gpu, "bf16", SMALL)
    trained = [tensor.requires_grad_() for tensor in (*tensors[:4], *tensors[6:])]
    sk.gated_delta_step(*tensors).square().sum().backward()
    assert all(tensor.grad.any() for tensor in trained)


def test_tokens_that_do_not_count_leave_the_gradients_finite(gpu, may_fall_back):
    tensors = make(gpu, "bf16", SMALL, tokens=3)
    tensors[0][:, 2] = torch.nan
    sk.gated_delta_step(
        *tensors[:6], tensors[6].requires_grad_(), *tensors[7:], length=torch.tensor([2], device=gpu)
    ).sum().backward()
    assert tensors[6].grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("qkv", lambda t: t[:, 1:]),
        ("z", lambda t: t[:1]),
        ("a", lambda t: t.float()),
        ("conv_state", lambda t: t[:1].expand(t.shape)),
        ("state", lambda t: t.bfloat16()),
        ("state", lambda t: t[:1]),
        ("conv_weight", lambda t: t[:, None]),
        ("norm_weight", lambda t: t[:8]),
    ],
)
def test_errors_name_the_argument(gpu, name, spoil):
    arguments = dict(zip(NAMES, tensors := make(gpu, "bf16", SMALL), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sk.gated_delta_step(**arguments | {name: spoil(arguments[name])})
    assert all(map(torch.equal, tensors, make(gpu, "bf16", SMALL)))

"""The fused step and the `generate` loop on the kernels, and with graphs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.models.decode import blocks, kept, room
from skinny_kernels.runtime import graphs

from .decoding import ALL, PROMPTS, Listener, cache_of, continued, generate, pair, step_by_step
from .test_swap import tiny


def test_the_report_says_why_not(gpu):
    assert "not that of a family" in str(sk.accelerate(tiny("glm4", gpu)))
    assert "no attention kernel for torch.float32" in sk.accelerate(tiny("llama", gpu, torch.float32)).unfused
    assert "call eval()" in sk.accelerate(tiny("llama", gpu).train()).unfused
    assert "Decoding is fused." in str(sk.accelerate(tiny("llama", gpu)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ("llama3 rope", "mistral", "qwen2", "qwen3", "phi3", "qwen3_5")),
        *((name, torch.bfloat16) for name in ("smollm3", "granite", "ministral", "olmo3", "gemma", "gemma2", "gemma3")),
        *((name, torch.bfloat16) for name in ("granite 4", "gemma4", "gemma4, wide heads")),
        *(
            (name, torch.float16)
            for name in ("llama3 rope", "qwen3", "phi3", "olmo2", "gemma3, wide heads", "gemma4_unified")
        ),
    ],
    ids=str,
)
def test_the_error_is_no_more_than_stocks(gpu, name, dtype, record_property):
    stock, ours = pair(name, gpu, dtype)
    tokens = continued(40 if gpu.type == "cuda" else 4)
    exact = step_by_step(copy.deepcopy(stock).float(), tokens)
    theirs, mine = ((step_by_step(model, tokens) - exact).norm().item() for model in (stock, ours))
    record_property("error over stock's", mine / theirs)
    assert mine <= 1.25 * theirs


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe"])
def test_the_error_with_the_same_experts(gpu, name):
    """Each row takes them all, so that no rounding changes the choice."""
    stock, ours = pair(name, gpu, torch.bfloat16)
    for router in (module for model in (stock, ours) for module in model.modules() if hasattr(module, "top_k")):
        router.top_k = 6
    tokens = continued(40 if gpu.type == "cuda" else 3)
    exact = step_by_step(copy.deepcopy(stock).float(), tokens)
    with sk.record_paths() as routes:
        theirs, mine = ((step_by_step(model, tokens) - exact).norm().item() for model in (stock, ours))
    assert mine <= 1.25 * theirs and any(route.op == "route" for route in routes)


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("name", ["qwen3", "phi3", "granite"])
def test_a_layer_is_five_launches(gpu, name, weights):
    assert launches(gpu, name, weights) == 2 * 5 + 1


@pytest.mark.parametrize("name", ["qwen3", "phi3", "granite"])
def test_the_same_in_int4(gpu, all_units, name):
    assert launches(gpu, name, "int4") == 2 * 5 + 1


@pytest.mark.parametrize(
    ("name", "count"), [("gemma", 5), ("gemma3", 7), ("olmo2", 9), ("qwen3_5", 5.5), ("gemma4_unified", 7)]
)
def test_the_other_families_launches(gpu, name, count):
    assert launches(gpu, name, None) == 2 * count + 1


def launches(gpu, name, weights):
    _, ours = pair(name, gpu, torch.bfloat16)
    sk.accelerate(ours, weights=weights)
    with torch.no_grad():
        output = ours(PROMPTS.to(gpu))
        with sk.record_paths() as routes:
            ours(PROMPTS[:, :1].to(gpu), **dict([cache_of(output)]))
    return routes.total()


@pytest.mark.parametrize(
    ("name", "weights"), [("gemma3", "fp8"), ("olmo3", "int8"), ("qwen3_5", "int4"), ("gemma4", "int4")]
)
def test_a_quantised_step_equals_the_models_own_layers(gpu, name, weights):
    _, ours = pair(name, gpu, torch.bfloat16)
    assert sk.accelerate(ours, weights=weights).decoding == "fused"
    fused = step_by_step(ours, tokens := continued(1))
    ours.model.register_forward_hook(lambda *_: None)
    assert (fused - step_by_step(ours, tokens)).norm() < 0.05 * fused.norm()


@pytest.mark.parametrize("name", ["qwen2", "phi3", "gemma3", "qwen3_5", "gemma4"])
def test_the_loop_gives_the_eager_steps_logits(gpu, name, monkeypatch):
    monkeypatch.setattr(room, "SPAN", 3)
    _, ours = pair(name, gpu, torch.bfloat16)
    output = generate(ours, 1, max_new_tokens=6, suppress_tokens=[0], **ALL)
    expected = step_by_step(ours, output.sequences[:, :-1])
    assert (torch.stack(output.logits[1:], 1) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("rows", [1, 9, 40, 64])
def test_batches_and_long_runs(real_gpu, rows):
    """Several stretches, and a cache long enough to be cut into parts."""
    stock, ours = pair("qwen3", real_gpu, torch.bfloat16)
    prompts = PROMPTS.repeat(22, 1)[:rows].to(real_gpu)
    output = generate(ours, rows, prompts, max_new_tokens=600, do_sample=True, suppress_tokens=[0], **ALL)
    mask = (output.sequences != 0).long()
    with torch.no_grad():
        options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        theirs, exact = (m(output.sequences, **options).logits[:, 5:-1] for m in (stock, copy.deepcopy(stock).float()))
    assert (torch.stack(output.logits, 1) - exact).norm() <= 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_logits_do_not_depend_on_max_new_tokens(gpu, name):
    _, ours = pair(name, gpu, torch.bfloat16)
    length, count = (350, 60) if gpu.type == "cuda" else (6, 3)
    prompts, stop = torch.randint(1, 128, (1, length)), [lambda input_ids, _: input_ids.shape[1] >= length + count]
    short, long = (generate(ours, 1, prompts, max_new_tokens=n, stopping_criteria=stop, **ALL) for n in (count, 900))
    assert torch.equal(torch.stack(short.logits), torch.stack(long.logits))


def test_steps_run_without_a_graph_if_none_can_be_made(gpu, may_fall_back):
    _, ours = pair("llama", gpu, torch.bfloat16)
    expected = generate(ours, max_new_tokens=3)
    kept.discard(ours)
    failing = mock.Mock(**{"capture.side_effect": torch.OutOfMemoryError("no room\nat all")})
    with sk.record_paths() as routes, mock.patch.object(graphs, "GraphSet", lambda device: failing):
        assert torch.equal(generate(ours, max_new_tokens=3), expected)
    assert routes["graph", "fallback", "no room"] == 2  # the prompt, and the steps


def test_an_interrupt_leaves_the_model_usable(gpu):
    _, ours = pair("llama", gpu, torch.bfloat16)
    expected = generate(ours, max_new_tokens=3)
    with pytest.raises(KeyboardInterrupt):
        generate(ours, **Listener(fail_at=8).options)
    assert torch.equal(generate(ours, max_new_tokens=3), expected)


def test_a_failed_capture_leaves_the_model_usable(real_gpu, monkeypatch):
    _, ours = pair("llama", real_gpu, torch.bfloat16)
    with torch.inference_mode():
        expected = generate(ours)
    kept.discard(ours)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(blocks, "attention_op", lambda *args, **kwargs: 1 / 0)
        generate(ours)
    listener = Listener()
    assert torch.equal(generate(ours, **listener.options), expected[:, :14])
    assert [entry[1] for entry in listener.log if entry[0] == "put"][1:] == expected[:, 6:14].t().tolist()


def test_threads_share_a_model(real_gpu):
    _, ours = pair("qwen2", real_gpu, torch.bfloat16)
    prompts = [torch.randint(1, 128, (1 + i % 3, 4 + i), device=real_gpu) for i in range(40)]

    def run(prompt):  # top_k=1 draws random numbers, and is still certain
        with torch.cuda.stream(torch.cuda.Stream() if len(prompt) > 1 else None):
            return ours.generate(
                prompt, max_new_tokens=10, do_sample=True, top_k=1, logits_processor=[break_ties]
            ).tolist()

    def break_ties(input_ids, scores):
        return scores - 1e-4 * torch.arange(128, device=real_gpu)

    expected = list(map(run, prompts))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, prompts)) == expected


@pytest.mark.slow
def test_a_thousand_calls_leave_memory_flat(real_gpu):
    _, ours = pair("llama", real_gpu, torch.bfloat16)

    def memory_after(calls):
        for i in range(calls):
            generate(ours, 1 + i % 3, torch.randint(1, 128, (3, 2 + i % 50)), max_new_tokens=2 + i % 4)
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert memory_after(150) == memory_after(1000)

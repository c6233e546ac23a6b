"""Calls of the model that the fused layers answer: a prompt, and steps that grow the cache in place."""

import copy

import pytest
import torch
from transformers import DynamicCache

import skinny_kernels as sk
from skinny_kernels.models.decode import blocks, caches, prefill

from .decoding import MODELS, PROMPTS, cache_of, continued, pair, states

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(autouse=True)
def prompts(monkeypatch):
    """Yields the length of each prompt that the fused layers took."""
    lengths, run = [], prefill.run
    monkeypatch.setattr(prefill, "run", lambda *args: lengths.append(args[1].shape[1]) or run(*args))
    monkeypatch.setattr(blocks, "MOST_ROWS_AN_EXPERT", 32)  # these models have few
    with torch.no_grad():
        yield lengths


def call(model, tokens, cache=None, **options):
    cache = DynamicCache(config=model.config) if cache is None else cache
    return model(None if tokens is None else tokens.to(model.device), past_key_values=cache, **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("padded", [False, True])
def test_prompts_equal_stock(references, prompts, name, padded):
    """Into an empty cache and a used one, with more rows than the kernels take and with fewer."""
    tokens = continued(50)

    def run(model):
        cache, logits = DynamicCache(config=model.config), []
        for first, end, keep in ((0, 25, 0), (25, 30, 2), (30, 31, 0), (31, 56, 1)):
            options = {"attention_mask": (tokens[:, :end] != 0).long()} if padded else {}
            logits.append(call(model, tokens[:, first:end], cache, logits_to_keep=keep, **options).logits)
        return logits, states(cache)

    torch.testing.assert_close(*map(run, pair(name)), **CLOSE)
    assert prompts == ([] if name == "gemma2" else [25, 5, 25])  # whose eager attention runs its own code


@pytest.mark.parametrize("name", MODELS)
def test_a_few_tokens_take_one_step(references, prompts, name):
    tokens = continued(14)[1:2]

    def run(model):
        cache, logits = DynamicCache(config=model.config), []
        for first, end, keep in ((0, 10, 1), (10, 18, 0), (18, 20, 1)):
            mask = (tokens[:, :end] != 0).long()
            logits.append(call(model, tokens[:, first:end], cache, logits_to_keep=keep, attention_mask=mask).logits)
        return logits, states(cache)

    torch.testing.assert_close(*map(run, pair(name)), **CLOSE)
    assert prompts in ([], [10])


@pytest.mark.parametrize("name", MODELS)
def test_the_output_has_the_models_own_class(references, name):
    assert len({type(call(model, PROMPTS)) for model in pair(name)}) == 1


def test_many_tokens_for_each_expert_take_the_models_own_code(references, prompts):
    tokens = continued(50)
    torch.testing.assert_close(*(call(model, tokens).logits for model in pair("mixtral")), **CLOSE)
    assert not prompts


def test_a_bad_token_leaves_an_empty_cache_empty(references):
    stock, ours = pair("qwen3_5")
    with pytest.raises(IndexError):
        call(ours, PROMPTS + 128, cache := DynamicCache(config=ours.config))
    torch.testing.assert_close(call(ours, PROMPTS[:1], cache).logits, call(stock, PROMPTS[:1]).logits, **CLOSE)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_single_token_that_is_padding(references, name):
    def run(model):
        mask, cache = torch.ones(3, 7, dtype=torch.int64), DynamicCache(config=model.config)
        mask[1, -1] = 0
        call(model, PROMPTS, cache)
        return call(model, PROMPTS[:, :1], cache, attention_mask=mask).logits

    torch.testing.assert_close(*map(run, pair(name)), **CLOSE)


def test_embeddings_and_positions_are_not_written(references, prompts):
    embeddings, positions = torch.randn(2, 64, 40).mT, torch.randint(100, (2, 40))
    before = embeddings.clone(), positions.clone()
    outputs = [call(model, None, DynamicCache(), inputs_embeds=embeddings, position_ids=positions) for model in pair()]
    torch.testing.assert_close(*((output.logits, states(cache_of(output)[1])) for output in outputs), **CLOSE)
    assert prompts == [40] and all(map(torch.equal, before, (embeddings, positions)))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"labels": PROMPTS}, None),
        ({"output_hidden_states": True}, None),
        ({"logits_to_keep": torch.tensor([0, 2])}, None),
        ({"attention_mask": torch.ones(3, 1, 6, 6, dtype=torch.bool)}, None),
        ({"is_causal": False}, None),
        ({}, lambda model: setattr(model.config, "is_causal", False)),
        ({}, lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False)),
        ({}, lambda model: model.set_attn_implementation("eager")),
        ({}, lambda model: model.model.layers[0].self_attn.register_forward_hook(lambda _, args, y: (-y[0], None))),
        ({}, lambda model: torch.set_grad_enabled(True)),
    ],
)
def test_other_prompts_take_the_stock_layers(references, prompts, options, change):
    models = pair()
    for model in models if change else ():
        change(model)
    outputs = [call(model, PROMPTS, **options) for model in models]
    torch.testing.assert_close(*({k: v for k, v in o.items() if k not in caches.NAMES} for o in outputs), **CLOSE)
    assert not prompts


@pytest.mark.parametrize(
    ("name", "weights", "dtype", "length"),
    [
        ("llama, biases", None, torch.float16, 24),
        ("qwen2", None, torch.bfloat16, 24),
        ("qwen3", None, torch.bfloat16, 24),
        ("qwen3", None, torch.bfloat16, 8),
        ("phi3, partial rope", None, torch.bfloat16, 24),
        ("qwen3", "fp8", torch.bfloat16, 24),
        ("phi3", "int4", torch.bfloat16, 24),
        ("phi3", "int4", torch.bfloat16, 8),
        ("llama", {"q_proj": "int8", "down_proj": "fp8"}, torch.bfloat16, 24),
    ],
)
def test_the_error_is_no_more_than_stocks(gpu, prompts, name, weights, dtype, length, record_property):
    stock, ours = pair(name, gpu, dtype)
    for layer, format in sk.accelerate(ours, weights=weights).quantised.items():
        weight = stock.get_submodule(layer).weight
        weight.copy_(sk.quantize_weight(weight, format.split()[0]).dequantize())
    tokens = continued(length - 6).to(gpu)
    exact, theirs, mine = (
        call(model, tokens, attention_mask=(tokens != 0).long()).logits[tokens != 0].float()
        for model in (copy.deepcopy(stock).float(), stock, ours)
    )
    ratio = ((mine - exact).norm() / (theirs - exact).norm()).item()
    record_property("error over stock's", ratio)
    assert ratio <= 1.25 and prompts == [length]


@pytest.mark.parametrize("name", ["qwen3", "qwen2"])
def test_a_later_turn_sees_the_earlier_ones(real_gpu, name):
    """Without padding, so that flash attention takes it."""
    stock, ours = pair(name, real_gpu, torch.bfloat16)
    tokens = torch.randint(1, 128, (2, 300), device=real_gpu)
    exact, theirs, mine = (
        call(model, tokens[:, 277:], cache_of(call(model, tokens[:, :277]))[1]).logits.float()
        for model in (copy.deepcopy(stock).float(), stock, ours)
    )
    assert (mine - exact).norm() <= 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize("name", ["llama", "phi3, partial rope", "qwen3"])
def test_a_token_has_the_same_key_in_a_prompt_and_in_a_step(gpu, name):
    """In the first layer, where both have the same input."""
    _, ours = pair(name, gpu, torch.bfloat16)
    whole, stepped = (cache_of(call(ours, tokens))[1] for tokens in (PROMPTS[:1], PROMPTS[:1, :2]))
    for i in range(2, 6):
        call(ours, PROMPTS[:1, i : i + 1], stepped)
    assert torch.equal(whole.layers[0].keys, stepped.layers[0].keys)


def test_a_long_prompts_gemms_are_recorded(gpu):
    _, ours = pair("llama", gpu, torch.bfloat16)
    with sk.record_paths() as routes:
        call(ours, continued(20), logits_to_keep=1)
    assert routes["linear", "vendor", "more than 64 rows"] == 2 * 7


@pytest.mark.parametrize("name", ["qwen3", "phi3"])
def test_a_prompt_needs_no_more_memory_than_in_stock(real_gpu, name):
    def peak(model):
        call(model, tokens, logits_to_keep=1)  # cuBLAS keeps a workspace
        torch.cuda.reset_peak_memory_stats()
        call(model, tokens, logits_to_keep=1)
        return torch.cuda.max_memory_allocated()

    tokens, (stock, ours) = torch.randint(128, (8, 512)), pair(name, real_gpu, torch.bfloat16)
    assert peak(ours) <= peak(stock)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_steps_move_the_cache_only_when_it_is_full(references, monkeypatch, name):
    monkeypatch.setattr(caches, "SPARE", 2)
    tokens, (stock, ours), places = continued(7), pair(name), []
    expected, cache = (cache_of(call(model, PROMPTS))[1] for model in (stock, ours))
    for i in range(6, 13):
        call(stock, tokens[:, i : i + 1], expected)
        call(ours, tokens[:, i : i + 1], cache)
        torch.testing.assert_close(states(cache), states(expected), **CLOSE)
        places.append(cache.layers[-1].keys.untyped_storage())
    assert [place is places[i // 3 * 3] for i, place in enumerate(places)] == [True] * 7
    assert places[2] is not places[3]


def sharing(cache):
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


def edited(edit):
    return lambda cache: edit(twin := sharing(cache)) or twin


@pytest.mark.parametrize(
    "branch",
    [
        sharing,
        copy.deepcopy,
        edited(lambda cache: cache.crop(-2)),
        edited(lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0]))),
        edited(lambda cache: setattr(cache.layers[0], "values", -cache.layers[0].values)),
    ],
)
def test_a_cache_and_its_branch_do_not_disturb_each_other(references, branch):
    def run(model):
        cache = cache_of(call(model, PROMPTS))[1]
        call(model, PROMPTS[:, :1], cache)
        both = branch(cache), cache
        logits = [call(model, PROMPTS[:, i : i + 1], both[i % 2]).logits for i in range(6)]
        return logits, list(map(states, both))

    torch.testing.assert_close(*map(run, pair()), **CLOSE)


def test_a_cache_leaves_inference_mode(references):
    def run(model):
        with torch.inference_mode():
            cache = cache_of(call(model, PROMPTS))[1]
            call(model, PROMPTS[:, :1], cache)
        return call(model, PROMPTS[:, 1:2], cache).logits

    torch.testing.assert_close(*map(run, pair()), **CLOSE)


def test_a_step_follows_a_new_view_of_a_weight(gpu, may_fall_back):
    """The address and the version stay as they were."""
    _, ours = pair("llama", gpu, torch.bfloat16)
    cache = cache_of(call(ours, PROMPTS))[1]

    def step(model):
        return call(model, PROMPTS[:, :1], copy.deepcopy(cache)).logits

    before, weight = step(ours), ours.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data.view(weight.shape[::-1]).t()
    viewed = step(ours)
    weight.data = weight.data.contiguous()
    assert (viewed - step(ours)).norm() < (viewed - before).norm() / 10

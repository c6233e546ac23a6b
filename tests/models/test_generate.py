"""The rules of the `generate` loop and the fused step, where results are exact: in fp32, on the ops' references."""

import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import skinny_kernels as sk
from skinny_kernels.models.decode import caches

from .decoding import (
    ALL,
    MODELS,
    PROMPTS,
    Listener,
    assert_same,
    cache_of,
    continued,
    generate,
    pair,
    read,
    step_by_step,
)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [1, 3])
def test_generate_equals_stock(references, name, rows):
    stock, ours = pair(name)
    for count in (12, 1, 3):
        assert_same(*(generate(model, rows, max_new_tokens=count, **ALL) for model in (ours, stock)))
    assert references[0] == 4  # from the prompt of 6 to the end of the span


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 2.0},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[7], [9, 11]]},
        {"eos_token_id": list(range(0, 128, 3))},
        {"eos_token_id": list(range(100)), "min_new_tokens": 6},
        {"eos_token_id": [*range(100), 500], "min_length": 9, "logits_processor": [lambda _, scores: scores.mul_(2)]},
        {"prefill_chunk_size": 4},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens), row + 50]},
    ],
)
def test_options_equal_stock(references, options):
    stock, ours = pair()
    expected = generate(stock, **options, **ALL)
    state = torch.random.get_rng_state()
    assert_same(generate(ours, **options, **ALL), expected)
    assert sum(references) == len(expected.logits) - 1 and torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.parametrize(("name", "window"), [("gemma4", 4), ("mistral", 1)])
def test_static_caches_with_shared_layers_or_a_window_of_one(references, name, window):
    models = pair(name)
    for model in models:
        model.config.sliding_window = window
    assert torch.equal(*(generate(model, 1, cache_implementation="static") for model in models))
    assert bool(references) == (window > 1)


def test_a_layers_scalar_may_have_another_dtype(references):
    models = pair("gemma4")
    for model in models:
        model.model.layers[1].layer_scalar = model.model.layers[1].layer_scalar.half()
    assert read(models[1]).blocks[5].out.sum_factor.dtype == torch.float16
    assert_same(*(generate(model, **ALL) for model in models))


def test_callbacks_see_what_they_see_in_stock(references):
    listeners = Listener(), Listener()
    results = [generate(model, **listener.options) for model, listener in zip(pair(), listeners, strict=True)]
    assert torch.equal(*results) and listeners[0].log == listeners[1].log and sum(references) == 7


def test_a_conversation_continues_from_its_cache(references):
    def converse(model):
        first = generate(model, **ALL)
        longer = torch.cat((first.sequences, PROMPTS[:, -2:]), 1)
        mask = torch.cat((PROMPTS != 0, torch.ones_like(longer[:, 6:])), 1)
        return generate(model, prompts=longer, attention_mask=mask, **ALL, **dict([cache_of(first)]))

    assert_same(*map(converse, pair("qwen2")))
    assert sum(references) == 22


def test_embeddings_as_the_prompt(references):
    def run(model):
        return model.generate(
            inputs_embeds=model.model.embed_tokens(PROMPTS[:1]), max_new_tokens=8, min_new_tokens=8, **ALL
        )

    assert_same(*map(run, pair()))
    assert sum(references) == 7


@pytest.mark.parametrize(
    "options",
    [
        {"assistant_early_exit": 1, "rows": 1},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"output_attentions": True, "return_dict_in_generate": True},
        {"use_cache": False},
    ],
)
def test_other_modes_take_the_stock_loop(references, options):
    models = pair()
    for model in models:
        model.set_attn_implementation("eager")
    expected, got = (generate(model, **options) for model in models)
    if "return_dict_in_generate" in options:
        expected, got = ({key: value for key, value in o.items() if key not in caches.NAMES} for o in (expected, got))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    assert not references
    generate(models[1])  # recording outputs leaves hooks behind, which are idle
    assert references


class Holder(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[..., :1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[1].register_forward_hook(lambda module, args, output: -output),
        lambda model: model.model.layers[0].mlp.act_fn.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda model: model.model.embed_tokens.register_forward_hook(lambda module, args, output: -output),
        lambda model: model.register_forward_hook(lambda module, args, output: output.logits.neg_() is None or None),
        lambda model: setattr(attention := model.model.layers[0].self_attn, "v_proj", Holder(attention.v_proj)),
        lambda model: setattr(model.model.norm, "forward", lambda x: -x),
    ],
)
def test_later_hooks_and_adapters_apply(references, change):
    stock, ours = pair()
    before = generate(ours)
    references.clear()
    for model in (stock, ours):
        change(model)
    assert torch.equal(generate(ours), generate(stock)) and not torch.equal(generate(stock), before)
    assert not references


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.up_proj.weight.data.neg_(),
        lambda layer: setattr(layer.mlp.up_proj, "weight", torch.nn.Parameter(-layer.mlp.up_proj.weight)),
        lambda layer: setattr(layer.mlp.down_proj, "bias", torch.nn.Parameter(torch.ones(64))),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 5.0),
        lambda layer: setattr(layer.self_attn, "scaling", -1.0),
        lambda layer: setattr(layer.self_attn.config, "num_hidden_layers", 1),
    ],
)
def test_later_edits_apply(references, change):
    stock, ours = pair()
    before = generate(ours)
    for model in (stock, ours):
        change(model.model.layers[0])
    assert torch.equal(generate(ours), generate(stock)) and not torch.equal(generate(stock), before)
    assert sum(references) == 22


def test_a_written_weight_is_no_longer_read_early(references):
    _, ours = pair()
    assert read(ours).blocks[1].down.static_weight
    ours.model.layers[0].mlp.down_proj.weight.detach().mul_(2)
    assert not read(ours).blocks[1].down.static_weight


@pytest.mark.parametrize("kind", [int, bool, torch.tensor, lambda stop: 3 * stop, lambda stop: 2 * stop])
def test_a_stopping_rule_may_give_a_number(references, kind):
    rules = [lambda input_ids, scores: kind(int(input_ids.shape[1] >= 9))]
    assert torch.equal(*(generate(model, stopping_criteria=rules) for model in pair())) and references


@pytest.mark.parametrize("name", ["llama", "mistral, short window"])
def test_callbacks_see_the_cache_as_in_stock(references, name):
    def run(model):
        cache, seen = DynamicCache(config=model.config), []

        def look(input_ids, scores):
            seen.append((cache.get_seq_length(), cache.layers[-1].keys.clone()))
            return scores

        rules = {"logits_processor": [look], "stopping_criteria": [lambda *_: cache.get_seq_length() >= 13]}
        return generate(model, past_key_values=cache, **rules), seen

    expected, got = map(run, pair(name))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    assert got[0].shape[1] == 14 and sum(references) == 7


def test_a_callback_may_edit_the_cache(references):
    def run(model):
        cache = DynamicCache(config=model.config)

        def edit(input_ids, scores):
            if input_ids.shape[1] == 8:
                cache.reorder_cache(torch.tensor([2, 0, 1]))
            return scores

        return generate(model, past_key_values=cache, logits_processor=[edit], **ALL)

    assert_same(*map(run, pair()))
    assert sum(references) == 11


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_window_of_the_callers_cache_applies(references, name):
    def run(model):
        config = copy.deepcopy(model.config)
        config.sliding_window = 7
        return generate(model, 1, past_key_values=DynamicCache(config=config), **ALL)

    assert_same(*map(run, pair(name)))
    assert sum(references) == 11


def test_a_pipeline(references):
    stock, ours = pair()
    sk.restore(pipeline := SimpleNamespace(model=ours))
    assert type(ours) is type(stock) and sk.accelerate(pipeline).unfused is None
    with pytest.raises(TypeError, match="module or a pipeline, not str"):
        sk.accelerate("a/name")


@pytest.mark.parametrize("name", MODELS)
def test_an_eager_step_equals_stock(references, name):
    tokens, models = continued(10), pair(name)
    with sk.record_paths() as routes:
        expected, got = (step_by_step(model, tokens) for model in models)
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    steps = sum(count for route, count in routes.items() if route.op in ("decode_attention", "gated_delta_step"))
    assert steps == 10 * models[0].config.num_hidden_layers + ("qwen3_5" in name)  # whose prompt is a launch too


def test_restore_and_copies(references):
    stock, ours = pair()
    assert type(ours).__name__ == "LlamaForCausalLM" and isinstance(ours, type(stock))
    assert pickle.loads(pickle.dumps(ours.__reduce_ex__(2)[1]))[0] is type(stock)
    assert torch.equal(generate(copy.deepcopy(ours)), generate(stock))
    sk.restore(ours)
    assert type(ours) is type(stock) and torch.equal(generate(ours), generate(stock)) and not references


def test_a_model_inside_a_wrapper(references):
    stock, ours = pair()
    sk.restore(wrapper := Holder(ours))
    assert type(ours) is type(stock) and sk.accelerate(wrapper).unfused is None
    assert torch.equal(generate(ours), generate(stock)) and references


def test_a_streamer_may_draw_random_numbers(references):
    streamer = mock.Mock(put=lambda _: torch.rand(3))
    assert torch.equal(*(generate(model, do_sample=True, temperature=5.0, streamer=streamer) for model in pair()))

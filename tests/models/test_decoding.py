"""The fused step and the `generate` loop.

The loop's rules are tested where results are exact: in fp32, on the ops' references. The rest runs on kernels.
"""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import LogitsProcessor, StoppingCriteria

import skinny_kernels as sk
from skinny_kernels.models import caches, decoder, generation

from ..simulator.posing import without_graphs
from .test_swap import tiny

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
    "dynamic rope": (
        "llama",
        {
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
            "max_position_embeddings": 12,
        },
    ),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral, short window": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {"eos_token_id": 2}),
    "phi3, longrope": (
        "phi3",
        {
            "eos_token_id": 2,
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 12,
            "max_position_embeddings": 48,
        },
    ),
}
PROMPTS = torch.tensor([[5, 9, 3, 77, 31, 8], [0, 0, 0, 14, 15, 92], [0, 65, 35, 89, 79, 32]])


def pair(name="llama", device="cpu", dtype=torch.float32):
    """A stock model and an accelerated copy."""
    family, more = copy.deepcopy(MODELS[name])
    stock = tiny(family, device, dtype, **more)
    ours = copy.deepcopy(stock)
    assert sk.accelerate(ours).unfused is None
    return stock, ours


def generate(model, rows=3, prompts=PROMPTS, **options):
    prompts = prompts[:rows].to(model.device)
    options = {"max_new_tokens": 12, "eos_token_id": None, "attention_mask": (prompts != 0).long()} | options
    torch.manual_seed(1)
    return model.generate(prompts, **options)


def cache_of(output):
    return next((name, output[name]) for name in caches.NAMES if name in output)


@pytest.fixture
def references(monkeypatch):
    """Fuses on the CPU, with short stretches. Yields the number of steps that each stretch made."""
    counts, replay = [], generation._replay
    monkeypatch.setattr(decoder, "require_kernels", lambda *args: None)
    monkeypatch.setattr(generation, "STRETCH", 5)
    monkeypatch.setattr(generation, "_replay", lambda *args: counts.append(replay(*args)) or counts[-1])
    with without_graphs():
        yield counts


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=2e-4, rtol=2e-4)
    torch.testing.assert_close(got.scores, expected.scores, atol=2e-4, rtol=2e-4)
    ours, theirs = cache_of(got)[1], cache_of(expected)[1]
    assert ours.get_seq_length() == theirs.get_seq_length()
    torch.testing.assert_close(*([(a.keys, a.values) for a in c.layers] for c in (ours, theirs)), atol=2e-4, rtol=2e-4)


ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [1, 3])
def test_generate_equals_stock(references, name, rows):
    stock, ours = pair(name)
    for count in (12, 1, 3):
        assert_same(*(generate(model, rows, max_new_tokens=count, **ALL) for model in (ours, stock)))
    assert references[0] == 5


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 2.0},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[7], [9, 11]]},
        {"eos_token_id": list(range(0, 128, 3))},
        {"eos_token_id": list(range(100)), "min_new_tokens": 6},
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


class Listener(LogitsProcessor):
    """A streamer, a processor and a stopping rule, which log every call."""

    def __init__(self, fail_at=None):
        self.log, self.fail_at = [], fail_at
        self.options = {"streamer": self, "logits_processor": [self], "stopping_criteria": [Stop(self.log)]}

    def put(self, tokens):
        self.log.append(("put", tokens.tolist()))

    def end(self):
        self.log.append("end")

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == self.fail_at:
            raise KeyboardInterrupt
        self.log.append(("process", input_ids.tolist()))
        return scores


class Stop(StoppingCriteria):
    def __init__(self, log):
        self.log = log

    def __call__(self, input_ids, scores):
        self.log.append(("stop", input_ids.tolist()))
        return input_ids.shape[1] >= 14 - torch.arange(len(input_ids), device=input_ids.device)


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
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2, "rows": 1},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"output_attentions": True, "return_dict_in_generate": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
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


class Adapter(torch.nn.Module):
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
        lambda model: setattr(attention := model.model.layers[0].self_attn, "v_proj", Adapter(attention.v_proj)),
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
    assert decoder.Decoder(ours).layers[0].down.keywords["static_weight"]
    ours.model.layers[0].mlp.down_proj.weight.detach().mul_(2)
    assert not decoder.Decoder(ours).layers[0].down.keywords["static_weight"]


def test_old_weights_are_let_go(references):
    _, ours = pair(dtype=torch.bfloat16)
    generate(ours, max_new_tokens=2)
    old = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
    sk.accelerate(ours, weights="fp8")
    assert old() is None
    new = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
    del ours
    gc.collect()
    assert new() is None


@torch.no_grad()
def step_by_step(model, tokens, first=6):
    """The logits of each step after the first `first` tokens, with the same tokens fed whatever they are."""
    tokens = tokens.to(model.device)
    mask = (tokens != 0).long()
    output, logits = model(tokens[:, :first], attention_mask=mask[:, :first]), []
    for i in range(first, tokens.shape[1]):
        output = model(tokens[:, i : i + 1], attention_mask=mask[:, : i + 1], **dict([cache_of(output)]))
        logits.append(output.logits.float())
    return torch.cat(logits, 1)


def continued(count):
    return torch.cat((PROMPTS, torch.randint(1, 128, (3, count))), 1)


@pytest.mark.parametrize("name", MODELS)
def test_an_eager_step_equals_stock(references, name):
    tokens = continued(10)
    with sk.record_paths() as routes:
        expected, got = (step_by_step(model, tokens) for model in pair(name))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    assert sum(count for route, count in routes.items() if route.op == "decode_attention") == 20


def test_restore_and_copies(references):
    stock, ours = pair()
    assert type(ours).__name__ == "LlamaForCausalLM" and isinstance(ours, type(stock))
    assert pickle.loads(pickle.dumps(ours.__reduce_ex__(2)[1]))[0] is type(stock)
    assert torch.equal(generate(copy.deepcopy(ours)), generate(stock))
    sk.restore(ours)
    assert type(ours) is type(stock) and torch.equal(generate(ours), generate(stock)) and not references


def test_a_model_inside_a_wrapper(references):
    stock, ours = pair()
    sk.restore(wrapper := Adapter(ours))
    assert type(ours) is type(stock) and sk.accelerate(wrapper).unfused is None
    assert torch.equal(generate(ours), generate(stock)) and references


def test_the_report_says_why_not(gpu):
    assert "not one of LlamaForCausalLM" in str(sk.accelerate(tiny("gemma", gpu)))
    assert "no attention kernel for torch.float32" in sk.accelerate(tiny("llama", gpu, torch.float32)).unfused
    assert "call eval()" in sk.accelerate(tiny("llama", gpu).train()).unfused
    assert "Decoding is fused." in str(sk.accelerate(tiny("llama", gpu)))


@pytest.mark.parametrize("name", ["llama3 rope", "mistral", "qwen2", "qwen3", "phi3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_error_is_no_more_than_stocks(gpu, name, dtype, record_property):
    stock, ours = pair(name, gpu, dtype)
    tokens = continued(40 if gpu.type == "cuda" else 4)
    exact = step_by_step(copy.deepcopy(stock).float(), tokens)
    theirs, mine = ((step_by_step(model, tokens) - exact).norm().item() for model in (stock, ours))
    record_property("error over stock's", mine / theirs)
    assert mine <= 1.25 * theirs


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("name", ["qwen3", "phi3"])
def test_a_layer_is_five_launches(gpu, name, weights):
    _, ours = pair(name, gpu, torch.bfloat16)
    sk.accelerate(ours, weights=weights)
    with torch.no_grad():
        output = ours(PROMPTS.to(gpu))
        with sk.record_paths() as routes:
            ours(PROMPTS[:, :1].to(gpu), **dict([cache_of(output)]))
    assert routes.total() == 2 * 5 + 1


@pytest.mark.parametrize("name", ["qwen2", "phi3"])
def test_the_loop_gives_the_eager_steps_logits(gpu, name, monkeypatch):
    monkeypatch.setattr(generation, "STRETCH", 3)
    _, ours = pair(name, gpu, torch.bfloat16)
    output = generate(ours, 1, max_new_tokens=6, suppress_tokens=[0], **ALL)
    expected = step_by_step(ours, output.sequences[:, :-1])
    assert (torch.stack(output.logits[1:], 1) - expected).norm() < 0.01 * expected.norm()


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
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(decoder, "decode_attention", lambda *args, **kwargs: 1 / 0)
        generate(ours)
    listener = Listener()
    assert torch.equal(generate(ours, **listener.options), expected[:, :14])
    assert [entry[1] for entry in listener.log if entry[0] == "put"][1:] == expected[:, 6:14].t().tolist()


def test_threads_share_a_model(real_gpu):
    _, ours = pair("qwen2", real_gpu, torch.bfloat16)
    prompts = [torch.randint(1, 128, (1 + i % 3, 4 + i), device=real_gpu) for i in range(40)]

    def run(prompt):  # top_k=1 draws random numbers, and is still certain
        with torch.cuda.stream(torch.cuda.Stream() if len(prompt) == 2 else None):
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

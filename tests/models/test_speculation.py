"""Steps that check drafts give what plain steps give, and nothing else can tell."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, LogitsProcessor

import skinny_kernels as sk
from skinny_kernels.models.decode import drafters, room, speculation
from skinny_kernels.models.decode.drafting import SPECULATES
from skinny_kernels.models.decode.kept import Kept

from .decoding import ALL, MODELS, PROMPTS, Listener, assert_same, cache_of, generate, pair, states
from .recording import captures
from .test_swap import tiny

RETURNS = {"return_dict_in_generate": True}
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.3}


@pytest.fixture
def steps(monkeypatch):
    """Yields the width of each step with drafts, and how many tokens it added."""
    noted, note = [], speculation.Speculation.note
    monkeypatch.setattr(speculation.Speculation, "note", lambda *args: noted.append(args[1:]) or note(*args))
    return noted


@pytest.fixture
def drafting(references, monkeypatch, steps):
    """The references stand in for kernels, although their bits depend on the number of rows."""
    monkeypatch.setattr(room, "SPAN", 16)
    monkeypatch.setattr(speculation, "_has_plain_bits", lambda *args: True)


@pytest.fixture
def foresee(monkeypatch):
    """Returns a function that makes lookup always propose these sequences' tokens, but for every seventh."""

    def install(sequences, wrong_every=7):
        known = torch.nn.functional.pad(sequences, (0, 16))
        known[:, ::wrong_every] = (known[:, ::wrong_every] + 1) % 128

        def propose(self, text, tokens):
            position = int(text.room.position)
            tokens.copy_(known[:, position : position + tokens.shape[1]])
            tokens[:, 0] = text.tokens[:, position]

        monkeypatch.setattr(drafters.Lookup, "propose", propose)
        monkeypatch.setattr(drafters.Lookup, "is_promising", lambda *args: True)

    return install


def assert_same_text_and_cache(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(states(cache_of(got)[1]), states(cache_of(expected)[1]), atol=2e-4, rtol=2e-4)


def gained(steps):
    return sum(count - 1 for _, count in steps)


@pytest.mark.parametrize("name", [name for name in MODELS if "wide" not in name and "qwen3_5" not in name])
def test_every_family(drafting, steps, foresee, name):
    stock, ours = pair(name)
    options = {"prompt_lookup_num_tokens": 7} if "moe" in name or name == "mixtral" else {}
    # Before Phi-3's switch of frequencies, at which some versions drop the cache, there is room for one whole step.
    prompts = PROMPTS[1:, 2:5]
    foresee((expected := generate(stock, 1, prompts, max_new_tokens=23, **RETURNS)).sequences)
    assert_same_text_and_cache(generate(ours, 1, prompts, max_new_tokens=23, **RETURNS, **options), expected)
    assert gained(steps) >= 3


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, SAMPLING, {"repetition_penalty": 5.0}], ids=["greedy", "sampled", "penalty"])
@pytest.mark.parametrize("outputs", [RETURNS, ALL], ids=["on the device", "on the host"])
def test_rules_noise_and_outputs(drafting, steps, foresee, rows, options, outputs):
    stock, ours = pair("qwen2")
    options = options | outputs | {"max_new_tokens": 40}
    foresee((expected := generate(stock, rows, **options)).sequences)
    after = torch.get_rng_state()
    assert_same(generate(ours, rows, **options), expected)
    assert torch.equal(torch.get_rng_state(), after)
    assert gained(steps) >= 10 and any(count < width for width, count in steps)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("outputs", [RETURNS, ALL], ids=["on the device", "on the host"])
def test_the_text_may_end_anywhere_in_a_draft(drafting, steps, foresee, rows, outputs):
    stock, ours = pair("mistral")
    whole = generate(stock, rows, max_new_tokens=14, **SAMPLING)
    for length in range(2, 12):
        end = {"eos_token_id": whole[0, 5 + length].item(), "pad_token_id": 0, "max_new_tokens": 14}
        for options in ({"max_new_tokens": length}, end, end | {"min_new_tokens": length + length % 2 - 1}):
            expected = generate(stock, rows, **options, **SAMPLING, **outputs)
            after = torch.get_rng_state()
            foresee(torch.cat((expected.sequences, whole[:, expected.sequences.shape[1] :]), 1), 99)
            assert_same(generate(ours, rows, **options, **SAMPLING, **outputs), expected)
            assert torch.equal(torch.get_rng_state(), after)
    assert gained(steps) > 50


@pytest.mark.parametrize("only", [None, "streamer"])
def test_callbacks_see_the_plain_loop(drafting, steps, foresee, only):
    stock, ours = pair()
    foresee(generate(stock, 2))
    listeners = Listener(), Listener()
    for model, listener in zip((stock, ours), listeners, strict=True):
        generate(model, 2, **{name: value for name, value in listener.options.items() if only in (None, name)})
    assert listeners[0].log == listeners[1].log and gained(steps)


@pytest.mark.parametrize("change", ["weight", "hook"])
def test_a_callbacks_change_to_the_model_applies_at_once(drafting, steps, foresee, change):
    class Change(LogitsProcessor):
        def __call__(self, input_ids, scores):
            if input_ids.shape[1] == 9 and change == "weight":
                self.model.lm_head.weight.mul_(2)
            elif input_ids.shape[1] == 9:
                self.model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output)
            return scores

    def run(model):
        processor = Change()
        processor.model = model
        return generate(model, 1, logits_processor=[processor], **ALL)

    stock, ours = pair()
    foresee((expected := run(stock)).sequences, 99)
    assert_same(run(ours), expected)
    assert gained(steps)


def test_a_stopping_rule_may_edit_the_last_token(drafting, steps, foresee):
    def edit(input_ids, scores):
        if input_ids.shape[1] == 10:
            input_ids[:, -1] = 42
        return False

    stock, ours = pair()
    foresee(generate(stock, 1), 99)
    assert torch.equal(generate(ours, 1, stopping_criteria=[edit]), generate(stock, 1, stopping_criteria=[edit]))
    assert gained(steps)


@pytest.mark.parametrize("pad", [-1, 999])
def test_a_pad_token_that_stock_never_embeds(drafting, foresee, pad):
    stock, ours = pair()
    foresee(whole := generate(stock, 2), 99)
    options = {"eos_token_id": [whole[0, 8].item(), whole[1, 9].item()], "pad_token_id": pad}
    expected = generate(stock, 2, **options)
    assert expected[0, -1] == pad and torch.equal(generate(ours, 2, **options), expected)


def test_a_streamer_may_edit_its_callers_cache(drafting, steps, foresee):
    def run(model):
        cache = DynamicCache(config=model.config)

        def put(tokens):
            if cache.get_seq_length() == 9:
                cache.layers[0].values = -cache.layers[0].values

        return generate(model, 1, past_key_values=cache, streamer=SimpleNamespace(put=put, end=lambda: None), **RETURNS)

    stock, ours = pair()
    foresee((expected := run(stock)).sequences)
    assert_same_text_and_cache(run(ours), expected)
    assert not steps


def test_lookup_finds_a_repeat_and_a_second_call_captures_nothing(drafting, steps):
    stock, ours = pair()
    for layer in (*stock.model.layers, *ours.model.layers):
        layer.self_attn.o_proj.weight.data.zero_()  # so a token depends on the last alone, and the text goes in circles
    prompt = generate(stock, 1, max_new_tokens=60)
    expected = generate(stock, 1, prompt, max_new_tokens=30, **RETURNS)
    assert_same_text_and_cache(generate(ours, 1, prompt, max_new_tokens=30, **RETURNS), expected)
    assert gained(steps) >= 10
    captures.reset_mock()
    assert_same_text_and_cache(generate(ours, 1, prompt, max_new_tokens=30, **RETURNS), expected)
    assert not captures.called


def test_a_prompt_of_embeddings_and_a_chats_next_turn(drafting, steps, monkeypatch):
    monkeypatch.setattr(drafters.Lookup, "is_promising", lambda *args: True)

    def run(model):
        first = model.generate(inputs_embeds=model.model.embed_tokens(PROMPTS[:1]), max_new_tokens=9, **RETURNS)
        text = torch.cat((PROMPTS[:1], first.sequences, PROMPTS[:1, :3]), 1)
        return model.generate(text, max_new_tokens=9, **dict([cache_of(first)]), **RETURNS)

    assert_same_text_and_cache(*map(run, pair("mistral")))
    assert steps


def slow_lookup(text, width):
    def match(end):
        return [end >= back and text[end - back] == text[-1 - back] for back in range(min(8, len(text)))], end

    start, longer = 1 + max(range(len(text) - 1), key=match), list(text)
    for i in range(width - 1):
        longer.append(longer[start + i])
    return longer[-width:]


@given(st.lists(st.integers(1, 3), min_size=2, max_size=40), st.integers(2, 8))
def test_lookup_copies_from_the_longest_and_latest_match(references, text, width):
    place = SimpleNamespace(end=48, position=torch.tensor([len(text) - 1]))
    tokens = torch.empty(1, width, dtype=torch.int64)
    drafters.look_up(drafters.Text(Kept(tokens.device), place, torch.tensor([text]), len(text) - 1, 4), tokens)
    assert tokens[0].tolist() == slow_lookup(text, width)


def test_drafts_that_keep_failing_stop(drafting, steps):
    """Sampled from three tokens, every short run has occurred before, and yet tells nothing."""
    options = {"do_sample": True, "temperature": 100.0, "suppress_tokens": list(range(3, 128)), "max_new_tokens": 300}
    generate(pair()[1], 1, **options)
    assert 0 < len(steps) < 15


@pytest.mark.parametrize(
    ("name", "rows", "speculate"), [("llama", 1, False), ("qwen3_5", 1, True), ("mixtral", 1, True), ("llama", 5, True)]
)
def test_where_there_are_none(drafting, steps, foresee, name, rows, speculate):
    stock, ours = pair(name)
    sk.accelerate(ours, speculate=speculate)
    ours.set_use_kernels(False)  # which accelerates it again
    foresee(expected := generate(stock, rows, PROMPTS.repeat(2, 1)))
    assert torch.equal(generate(ours, rows, PROMPTS.repeat(2, 1)), expected) and not steps


def test_pytorchs_code_gets_drafts_only_on_request(references, steps, foresee):
    stock, ours = pair()
    foresee(expected := generate(stock, 1))
    assert torch.equal(generate(ours, 1), expected) and not steps
    assert torch.equal(generate(ours, 1, prompt_lookup_num_tokens=2), expected)
    assert max(width for width, _ in steps) == 3


def test_speculate_is_a_bool():
    with pytest.raises(TypeError, match="speculate is 7"):
        sk.accelerate(tiny(), speculate=7)


def near_copy(model, noise):
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.data.mul_(1 + noise * torch.randn_like(assistant.lm_head.weight))
    return assistant


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("outputs", [RETURNS, ALL], ids=["on the device", "on the host"])
def test_an_assistant_that_equals_the_model_is_always_right(drafting, steps, monkeypatch, name, outputs):
    """After pauses too, in which its cache falls behind."""
    monkeypatch.setattr(speculation.Speculation, "is_due", lambda self, left: left > 1 and left % 7 > 1)
    stock, ours = pair(name)
    sk.accelerate(assistant := copy.deepcopy(stock))
    options = outputs | {"max_new_tokens": 50}
    assert_same(generate(ours, 1, assistant_model=assistant, **options), generate(stock, 1, **options))
    assert sum(count < width for width, count in steps) <= 4 < len(steps)  # at the ends of stretches


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("noise", [0.2, 100])
def test_a_poorer_assistant_changes_nothing(drafting, steps, options, noise):
    stock, ours = pair("mistral")
    sk.accelerate(assistant := near_copy(stock, noise))
    options = options | RETURNS | {"max_new_tokens": 60}
    assert_same_text_and_cache(generate(ours, 1, assistant_model=assistant, **options), generate(stock, 1, **options))
    assert steps and (noise < 1 or len(steps) < 10)


def test_an_assistant_that_is_not_accelerated_takes_transformers_loop(drafting, steps):
    stock, ours = pair()
    with sk.record_paths() as routes:
        assert torch.equal(generate(ours, 1, assistant_model=near_copy(stock, 0.2)), generate(stock, 1))
    assert not steps and any(route.op == "decode_attention" for route in routes)


@pytest.mark.parametrize(("rows", "count", "message"), [(2, 3, "batch_size = 1"), (1, 0, "num_output_tokens")])
def test_transformers_own_errors_stay(drafting, rows, count, message):
    with pytest.raises(ValueError, match=message):
        generate(pair()[1], rows, prompt_lookup_num_tokens=count)


@pytest.mark.parametrize(
    ("name", "weights", "rows", "outputs"),
    [
        ("mistral", None, 1, RETURNS),
        ("qwen3", "fp8", 1, ALL),
        ("llama, biases", "int4", 2, ALL),
        ("gemma3", "nvfp4", 1, ALL),
    ],
)
def test_the_kernels_give_the_same_bits(gpu, steps, foresee, name, weights, rows, outputs):
    _, ours = pair(name, gpu, torch.bfloat16)
    options = outputs | {"prompts": PROMPTS.roll(-1, 0), "max_new_tokens": 300 if gpu.type == "cuda" else 2 + 8 // rows}
    sk.accelerate(ours, weights=weights)
    vars(ours)[SPECULATES] = False
    foresee((expected := generate(ours, rows, **options)).sequences, 11)
    vars(ours)[SPECULATES] = True
    got = generate(ours, rows, **options)
    assert torch.equal(got.sequences, expected.sequences) and gained(steps) >= 3
    torch.testing.assert_close(*((each.logits, states(cache_of(each)[1])) for each in (got, expected)), atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_lookup_in_real_graphs(real_gpu, steps, options):
    _, ours = pair("qwen3", real_gpu, torch.bfloat16)
    options = options | {"max_new_tokens": 600, "top_k": 2, "repetition_penalty": 1.0}
    got, after = generate(ours, 1, **options), torch.cuda.get_rng_state()
    sk.accelerate(ours, speculate=False)
    assert torch.equal(got, generate(ours, 1, **options)) and torch.equal(after, torch.cuda.get_rng_state())
    assert steps


def test_the_trial_notices_other_bits(gpu, steps, foresee, monkeypatch):
    _, ours = pair("llama", gpu, torch.bfloat16)
    logits = speculation.Decoder.logits
    monkeypatch.setattr(
        speculation.Decoder, "logits", lambda self, hidden: logits(self, hidden * hidden.shape[1] ** 0.1)
    )
    foresee(PROMPTS[:1].repeat(1, 3).to(gpu))
    generate(ours, 1, max_new_tokens=9)
    assert not steps

"""A model's own step, replayed: on recorded graphs on the CPU, and on real ones."""

import copy

import pytest
import torch
from transformers.models.vaultgemma import modeling_vaultgemma

import skinny_kernels as sk
from skinny_kernels.models import stock_code
from skinny_kernels.models.decode import caches, loop

from .decoding import ALL, LONGROPE, PROMPTS, Listener, assert_same, cache_of, generate, pair
from .test_swap import tiny
from .tiny_types import arguments, tiny_type
from .walk import MOST_ERROR, compare

# Windows and no RoPE in some layers, a delta-net, a wrapper, learnt positions, cross-attention, no attention, ALiBi
TYPES = ["exaone4", "olmo_hybrid", "glm4v", "gpt2", "opt", "t5", "bart", "mamba2", "bloom"]


@pytest.fixture(params=["cpu", "cuda"])
def place(request, monkeypatch, may_fall_back):
    """The device, and the number of steps that each stretch made. The models are fp32, so they run on PyTorch."""
    if request.param == "cpu":
        return "cpu", request.getfixturevalue("references")
    counts, replay = [], loop._replay
    monkeypatch.setattr(loop, "_replay", lambda *args: counts.append(replay(*args)) or counts[-1])
    return request.getfixturevalue("real_gpu"), counts


def accelerated(stock, counts, decoding="graph"):
    report = sk.accelerate(ours := copy.deepcopy(stock))
    assert report.decoding == decoding, report.unfused
    counts.clear()
    return ours


def assert_same_text(ours, stock, **options):
    outputs = []
    for model in (ours, stock):
        torch.manual_seed(1)
        outputs.append(model.generate(**arguments(model), max_new_tokens=12, **ALL, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", TYPES)
def test_a_type_gives_stocks_text(place, name):
    device, counts = place
    ours = accelerated(stock := tiny_type(name, device), counts)
    assert_same_text(ours, stock)
    assert_same_text(ours, stock, do_sample=True, top_k=5)
    assert sum(counts) == 22


@pytest.mark.parametrize("name", ["exaone4", "olmo_hybrid", "t5"])
def test_beams_give_stocks_text(place, name):
    device, counts = place
    assert_same_text(accelerated(stock := tiny_type(name, device), counts), stock, num_beams=3)


@pytest.mark.parametrize("way", ["graph", "fused"])
def test_a_state_is_handed_back_as_it_was_at_the_last_token(references, way):
    """The loop runs a step ahead of the stopping rules, and a recurrent state cannot be taken back."""
    ours = accelerated(stock := tiny_type("olmo_hybrid" if way == "graph" else "qwen3_5_text"), references, way)

    def converse(model):
        end = int(generate(model, 1)[0, 9])
        first = generate(model, 1, eos_token_id=end, **ALL)
        assert first.sequences.shape[1] <= 10
        return generate(model, prompts=first.sequences, attention_mask=None, **dict([cache_of(first)]), **ALL).logits

    torch.testing.assert_close(converse(ours), converse(stock), atol=2e-3, rtol=2e-3)


def test_callbacks_see_what_they_see_in_stock(references):
    logs = []
    for model in pair("vaultgemma"):
        generate(model, **(listener := Listener()).options)
        logs.append(listener.log)
    assert logs[0] == logs[1] and sum(references)


@pytest.mark.parametrize("name", ["llama", "vaultgemma"])
def test_a_call_that_ends_early_draws_what_stock_draws(place, name):
    device, _ = place
    stock = tiny_type(name, device).to(torch.float32 if device == "cpu" else torch.bfloat16)
    sk.accelerate(ours := copy.deepcopy(stock))
    end = int(generate(ours, 1, do_sample=True)[0, 9])
    count = generate(ours, 1, do_sample=True, eos_token_id=end).shape[1] - PROMPTS.shape[1]
    draws = torch.rand(4, device=device)
    generate(stock, 1, do_sample=True, max_new_tokens=count)
    assert count <= 4 and torch.equal(draws, torch.rand(4, device=device))


@pytest.mark.parametrize("name", ["llama", "vaultgemma"])
def test_an_adapter_that_is_switched_off_is_noticed(references, name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        "CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, use_dora=name == "llama"
    )
    stock = peft.get_peft_model(pair(name)[0], config).eval()
    ours = accelerated(stock, references)
    assert_same(adapted := generate(ours, **ALL), generate(stock, **ALL))
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same(plain := generate(ours, **ALL), generate(stock, **ALL))
    assert not torch.allclose(adapted.logits[1], plain.logits[1], atol=0.01) and sum(references) == 22


def test_any_batch_is_replayed(references):
    stock, ours = pair("vaultgemma")
    assert_same(*(generate(model, 70, PROMPTS.repeat(24, 1), **ALL) for model in (ours, stock)))
    assert sum(references) == 11


def counts_its_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.down_proj(self.up_proj(x)) * self.calls


def reads_the_device(self, x):
    return self.down_proj(self.up_proj(x)) * (1 if x.sum() > 0 else -1)


def reads_every_slot(self, **kwargs):
    output, weights = ATTENTION(self, **kwargs)
    return output + caches.cache_of(kwargs)[1].layers[self.layer_idx].values.mean(), weights


ATTENTION = modeling_vaultgemma.VaultGemmaAttention.forward


@pytest.mark.parametrize(
    ("owner", "forward", "reason"),
    [
        (modeling_vaultgemma.VaultGemmaMLP, counts_its_calls, "keeps state in Python"),
        (modeling_vaultgemma.VaultGemmaMLP, reads_the_device, "reads the device"),
        (modeling_vaultgemma.VaultGemmaAttention, reads_every_slot, "away from its eager step"),
    ],
)
@pytest.mark.parametrize("trusted", [False, True], ids=["the user's", "as if transformers'"])
def test_a_step_that_cannot_be_replayed_runs_eagerly(place, monkeypatch, owner, forward, reason, trusted):
    device, counts = place
    monkeypatch.setattr(owner, "forward", forward)
    if trusted:
        monkeypatch.setattr(stock_code, "require_known", lambda code: None)
    stock = tiny_type("vaultgemma", device)
    report = sk.accelerate(ours := copy.deepcopy(stock))
    assert report.decoding == "eager" and (reason if trusted else owner.__name__) in report.unfused
    assert_same_text(ours, stock)
    assert not sum(counts)


@pytest.mark.parametrize(
    ("settings", "decoding"),
    [
        ({"do_sample": True, "top_p": 0.9}, "fused"),
        ({"num_beams": 2}, "fused"),
        ({"cache_implementation": "static"}, "fused"),
        ({"use_cache": False}, "eager"),
        ({"prompt_lookup_num_tokens": 2}, "fused"),
        ({"assistant_early_exit": 1}, "eager"),
    ],
)
def test_the_report_heeds_the_generation_config(references, settings, decoding):
    model = pair()[0]
    model.generation_config.update(**settings)
    report = sk.accelerate(model)
    assert (report.decoding, report.unfused is None) == (decoding, decoding == "fused")


@pytest.mark.parametrize("name", ["exaone4", "glm4", "gpt2", "bart"])
def test_the_models_own_attention_runs_on_our_kernel(real_gpu, name, may_fall_back):
    with sk.record_paths() as routes:
        row = compare(name, real_gpu, turns=0)
    assert row["decoding"] == "graph" and row["error"] <= MOST_ERROR * row["stock error"]
    assert {route.path for route in routes if route.op == "decode_attention"} == {"kernel"}


def test_repeated_heads_are_real_for_code_that_is_not_sdpa(references):
    stock = tiny_type("glm4")
    stock.set_attn_implementation("eager")
    assert_same_text(accelerated(stock, references), stock)
    assert sum(references) == 11


def test_a_window_that_is_counted_from_the_last_slot_is_found(references):
    """The first trial passes, since its room is no longer than the window."""
    stock = tiny_type("gpt_neo")
    stock.config.window_size = 26
    stock = type(stock)(stock.config).eval()
    ours = accelerated(stock, references)
    assert_same(*(generate(model, max_new_tokens=40, **ALL) for model in (ours, stock)))
    assert 0 < sum(references) < 26


@pytest.mark.parametrize("prompt", [12, 16])
def test_no_step_runs_ahead_past_a_table_of_positions(references, prompt):
    stock = tiny_type("gpt2")
    stock.config.n_positions = 16
    stock = type(stock)(stock.config).eval()
    ours, prompts = accelerated(stock, references), torch.randint(1, 128, (1, prompt))
    stop = [lambda input_ids, _: input_ids.shape[1] > 16]
    assert torch.equal(*(generate(model, 1, prompts, stopping_criteria=stop) for model in (ours, stock)))


@pytest.mark.parametrize("rope", [LONGROPE, {"rope_type": "default", "rope_theta": 100.0}])
def test_a_model_may_drop_its_cache_in_mid_call(references, rope):
    """Phi-3 does, at its trained length."""
    lengths = {"original_max_position_embeddings": 13, "max_position_embeddings": 52}
    stock = tiny("phi3", dtype=torch.float32, eos_token_id=2, hidden_act="gelu", rope_parameters=dict(rope), **lengths)
    sk.accelerate(ours := copy.deepcopy(stock))
    assert_same(generate(ours, **ALL), generate(stock, **ALL))


def test_a_trial_leaves_dynamic_rope_as_it_was(references):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    stock = tiny("glm4", dtype=torch.float32, rope_parameters=rope, max_position_embeddings=12)
    generate(stock, max_new_tokens=30)
    sk.accelerate(ours := copy.deepcopy(stock))
    assert_same(*(generate(model, prompts=PROMPTS.repeat(1, 3), **ALL) for model in (ours, stock)))

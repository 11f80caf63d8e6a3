"""transformers' own classes with their own fresh caches, tiny and randomly initialised."""

import pytest
import torch
import transformers

import rushlight
from tests.capture.harness import compiles_like_eager
from tests.corpus.python_state import PHASE, holding
from tests.harness import close

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def decoder(kind, length=1, **config):
    def step(self, tokens):
        return self.decoder(input_ids=tokens, cache=self.cache, use_cache=True).logits[0]

    def case():
        settings = transformers.AutoConfig.for_model(kind, **SIZES, **config)
        module = holding(
            step,
            decoder=transformers.AutoModelForCausalLM.from_config(settings),
            cache=transformers.StaticCache(config=settings, max_cache_len=32),
        )
        return module, [(torch.randint(3, 96, (1, length)),) for _ in range(7)]

    return case


def test_a_static_cache_is_state_under_its_own_names_and_needs_no_branch():
    model = compiles_like_eager(decoder("qwen3", **HEADS))
    parts = ("keys", "values", "cumulative_length")
    assert set(model.state_dict()) == {f"cache.layers.{n}.{p}" for n in (0, 1) for p in parts}


def test_a_sliding_window_that_branches_on_a_counter():
    compiles_like_eager(decoder("gemma3_text", **HEADS, **WINDOW))


def test_a_recurrence_whose_first_call_is_another_algorithm():
    assert PHASE in compiles_like_eager(decoder("mamba", state_size=8)).state_dict()


@pytest.mark.parametrize("length", [1, 3])
def test_a_mixture_of_experts(length):
    compiles_like_eager(decoder("qwen3_moe", length, **HEADS, **EXPERTS))


def test_a_cache_among_the_results_is_refused_with_a_fix_that_works():
    settings = transformers.T5Config(vocab_size=96, d_model=16, d_kv=4, d_ff=16, num_layers=1)
    module, tokens = transformers.T5Model(settings).eval(), torch.tensor([[5, 6, 7]])
    given = {"input_ids": tokens, "decoder_input_ids": tokens}
    with pytest.raises(rushlight.RushlightError, match=r"(?s)EncoderDecoderCache.*use_cache=False"):
        rushlight.compile(module, (), given)
    given["use_cache"] = False
    close(dict(rushlight.compile(module, (), given)(**given)), dict(module(**given)))


def test_sizes_that_are_kept_in_buffers():
    def case():
        config = transformers.EncodecConfig(num_filters=2, hidden_size=8, upsampling_ratios=[2, 3])
        return transformers.EncodecModel(config).encoder, [(torch.randn(1, 1, 50),)]

    compiles_like_eager(case)

"""Tiny, randomly initialised decoders of the published models' architectures."""

import numpy as np
import pytest
import torch
import transformers

import rushlight
from examples.language_model import generate as example

CONTEXT, CHUNK, LAYERS = 21, 4, 2
SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
CONFIGS = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=CONFIGS)
def built(request):
    torch.manual_seed(0)
    options = {**SIZES, **CONFIGS[request.param], "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(request.param, **options)
    decoder = transformers.AutoModelForCausalLM.from_config(config)
    return example.compile_decoder(decoder, CONTEXT, CHUNK), decoder


@pytest.mark.parametrize("length", [1, 2, 5, 11, CONTEXT - 1, CONTEXT])
def test_a_prompt_of_any_length_gives_eagers_tokens(built, length):
    model, decoder = built
    tokens = torch.randint(97, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    made = list(example.generate(model, tokens, CONTEXT))
    logits = decoder(torch.tensor([[*tokens, *made[:-1]]]), use_cache=False).logits
    assert made == logits[0, length - 1 :].argmax(-1).tolist()


def test_attention_is_fused_and_caches_are_written_in_place(built):
    report = built[0].report
    kernels = [kernel.function for kernel in report.kernels]
    assert (
        sum(name.startswith("attention") for name in kernels) == 2 * LAYERS
    )  # for one token, and more
    assert max(copy.bytes for copy in report.copies) <= CHUNK * 32 * 4


def test_a_position_past_the_cache_is_an_error_with_the_state_intact(built):
    model = built[0].clone()
    example.prefill(model, [1] * CONTEXT)
    before, tokens = model.state_dict(), np.ones((1, CHUNK), np.int64)
    for count in (1, CHUNK):
        with pytest.raises(rushlight.RushlightError, match=r"(?s)out of range.*state is as it was"):
            model(tokens[:, :count])
    np.testing.assert_equal(model.state_dict(), before)

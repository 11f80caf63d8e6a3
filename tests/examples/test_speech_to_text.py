"""A tiny, randomly initialised Whisper."""

import torch
import transformers

import rushlight
from examples.speech_to_text import transcribe as example


def test_two_clips_give_eagers_tokens():
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in sizes.items()
        },
        **dict.fromkeys(
            ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"), 0
        ),
        vocab_size=97,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=20,
        max_target_positions=12,
        init_std=0.5,
    )
    whisper = transformers.WhisperForConditionalGeneration(config)
    model, prompt, made = rushlight.compile(example.methods(whisper)), [1, 2], []
    for features in torch.randn(2, 1, 8, 40):
        made.append(tokens := example.transcribe(model, features, prompt, end=-1, most=12))
        assert example.eager_tokens(whisper, features, [*prompt, *tokens[:-1]])[1:] == tokens
    assert made[0] != made[1] and len(set(made[0])) > 2

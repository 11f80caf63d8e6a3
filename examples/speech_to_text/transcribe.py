"""Transcribes speech with Whisper, compiled to C as two methods over transformers' own caches.

python -m examples.speech_to_text.transcribe [RECORDING] [--check]
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import (
    EncoderDecoderCache,
    StaticCache,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

import rushlight
from examples.voice_activity.detect import SAMPLE, read_chunks
from examples.voice_activity.silero import SAMPLE_RATE

MOST_TOKENS = 128


def methods(whisper: WhisperForConditionalGeneration) -> dict[str, tuple[Callable, tuple]]:
    """`encode` takes a clip's features. `decode` takes one token and what `encode` gave."""
    config = whisper.eval().config
    lengths = min(MOST_TOKENS, config.max_target_positions), config.max_source_positions
    cache = EncoderDecoderCache(*(StaticCache(config, max_cache_len=n) for n in lengths))

    def decode(token: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        return whisper(decoder_input_ids=token, encoder_outputs=(audio,), cache=cache).logits[0, -1]

    features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    audio = torch.zeros(1, config.max_source_positions, config.d_model)
    token = torch.zeros(1, 1, dtype=torch.int64)
    return {"encode": (whisper.model.encoder, (features,)), "decode": (decode, (token, audio))}


def transcribe(
    model: rushlight.Model, features: torch.Tensor, prompt: Sequence[int], end: int, most: int
) -> list[int]:
    """The greedy tokens that follow the prompt, up to `end` or until there are `most` in all."""
    model.reset()
    audio = model.methods["encode"](features).last_hidden_state
    tokens = list(prompt)
    for position in range(most - 1):
        logits = model.methods["decode"](torch.tensor([[tokens[position]]]), audio)
        if position == len(tokens) - 1:
            tokens.append(int(logits.argmax()))
            if tokens[-1] == end:
                break
    return tokens[len(prompt) :]


@torch.no_grad()
def eager_tokens(
    whisper: WhisperForConditionalGeneration, features: torch.Tensor, tokens: Sequence[int]
) -> list[int]:
    """What eager PyTorch, with no cache, would choose after each of these tokens."""
    logits = whisper(features, decoder_input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0].argmax(-1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes up to 30 seconds of English.")
    parser.add_argument("recording", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub name, or a folder")
    parser.add_argument("--check", action="store_true", help="compare with eager PyTorch")
    parser.add_argument("--save", type=Path, metavar="DIR", help="also save the C library here")
    options = parser.parse_args()

    samples = read_chunks(options.recording).ravel()
    processor = WhisperProcessor.from_pretrained(options.model, language="en", task="transcribe")
    features = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    whisper = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    model = rushlight.compile(methods(whisper), name="whisper")
    if options.save:
        model.save(options.save)

    prompt, end = processor.tokenizer.prefix_tokens, processor.tokenizer.eos_token_id
    tokens = transcribe(model, features, prompt, end, MOST_TOKENS)
    print(processor.decode(tokens, skip_special_tokens=True).strip())
    if options.check:
        if eager_tokens(whisper, features, [*prompt, *tokens[:-1]])[len(prompt) - 1 :] != tokens:
            raise SystemExit("Eager PyTorch gives other tokens.")
        print(f"All {len(tokens)} tokens are eager PyTorch's.")


if __name__ == "__main__":
    main()

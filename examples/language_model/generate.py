"""Generates text with a Hugging Face decoder that is compiled to C.

python -m examples.language_model.generate HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time"
"""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import rushlight


class Step(torch.nn.Module):
    """Feeds tokens to the cache. Prefill needs no logits, which spares it the largest layer."""

    def __init__(self, cached: torch.nn.Module, gives_logits: bool) -> None:
        super().__init__()
        self.cached, self.gives_logits = cached, gives_logits

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor | None:
        logits = self.cached(input_ids=tokens, cache_position=positions)
        return logits[0, -1] if self.gives_logits else None


def export(
    decoder: PreTrainedModel, context: int, chunk: int
) -> dict[str, torch.export.ExportedProgram]:
    """Two methods over one cache: `prefill` takes a chunk of tokens, and `decode` takes one."""
    decoder.generation_config.use_cache = True
    decoder.generation_config.cache_implementation = "static"
    cached = TorchExportableModuleWithStaticCache(
        decoder.eval(), batch_size=1, max_cache_len=context
    )

    def method(count: int, gives_logits: bool) -> torch.export.ExportedProgram:
        example = (torch.zeros(1, count, dtype=torch.int64), torch.arange(count))
        with torch.no_grad():
            return torch.export.export(Step(cached, gives_logits), example, strict=True)

    return {"prefill": method(min(chunk, context), False), "decode": method(1, True)}


def prefill(model: rushlight.Model, tokens: Sequence[int], context: int) -> None:
    """Any number of tokens that fits. Padding lands in slots that stay hidden until rewritten."""
    method = model.methods["prefill"]
    chunk = method.signature.inputs[1].shape[0]
    padded = np.array([*tokens, *[0] * chunk], np.int64)
    for start in range(0, len(tokens), chunk):
        start = min(start, context - chunk)  # the last chunk may overlap the one before
        method(padded[None, start : start + chunk], np.arange(start, start + chunk))


def generate(model: rushlight.Model, prompt: Sequence[int], context: int) -> Iterator[int]:
    """Greedy tokens, until the cache is full."""
    if not 0 < len(prompt) <= context:
        raise ValueError(f"The prompt has {len(prompt)} tokens, and from 1 to {context} fit.")
    model.reset()
    prefill(model, prompt[:-1], context)
    token = prompt[-1]
    for position in range(len(prompt) - 1, context):
        token = int(model.methods["decode"](np.array([[token]]), np.array([position])).argmax())
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with a compiled decoder.")
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--context", type=int, default=256, help="the length of the cache")
    parser.add_argument("--chunk", type=int, default=48, help="tokens for each call of prefill")
    parser.add_argument("--weight-dtype", choices=["float32", "float16", "int8"], default="float32")
    parser.add_argument("--save", metavar="DIR", help="also save the C library here")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not 0 < len(prompt) <= options.context:
        parser.error(f"the prompt has {len(prompt)} tokens, and from 1 to {options.context} fit")
    decoder = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    methods = export(decoder, options.context, options.chunk)
    model = rushlight.compile(methods, name="decoder", weight_dtype=options.weight_dtype)
    if options.save:
        model.save(options.save)

    made: list[int] = []
    for token in generate(model, prompt, options.context):
        if token == tokenizer.eos_token_id or len(made) == options.tokens:
            break
        made.append(token)
    print(tokenizer.decode([*prompt, *made]))


if __name__ == "__main__":
    main()

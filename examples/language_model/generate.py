"""Generates text with a Hugging Face decoder that is compiled to C.

python -m examples.language_model.generate HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time"
"""

import argparse
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

import rushlight


def methods(
    decoder: PreTrainedModel, context: int, chunk: int
) -> dict[str, tuple[Callable, tuple]]:
    """Two methods over one cache: `prefill` takes a chunk of tokens, and `decode` takes one."""
    cache = StaticCache(config=decoder.eval().config, max_cache_len=context)

    def prefill(tokens: torch.Tensor, padding: torch.Tensor) -> None:
        """It gives no logits, which spares it the largest layer."""
        decoder(input_ids=tokens, cache=cache, use_cache=True)
        count = padding.item()
        torch._check(count >= 0)
        cache.crop(-count)

    def decode(token: torch.Tensor) -> torch.Tensor:
        return decoder(input_ids=token, cache=cache, use_cache=True).logits[0, -1]

    tokens = torch.zeros(1, min(chunk, context), dtype=torch.int64)
    return {"prefill": (prefill, (tokens, torch.tensor(0))), "decode": (decode, (tokens[:, :1],))}


def prefill(model: rushlight.Model, tokens: Sequence[int], context: int) -> None:
    """Starts the cache afresh with any number of tokens that fits."""
    model.reset()
    chunk = model.methods["prefill"].signature.inputs[0].shape[1]
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        if start + chunk <= context:
            padding = chunk - len(part)
            model.methods["prefill"](np.array([[*part, *[0] * padding]]), np.array(padding))
        else:  # the padding would pass the end of the cache
            model.methods["decode"].run([np.array([[token]]) for token in part])


def generate(model: rushlight.Model, prompt: Sequence[int], context: int) -> Iterator[int]:
    """Greedy tokens, until the cache is full."""
    if not 0 < len(prompt) <= context:
        raise ValueError(f"The prompt has {len(prompt)} tokens, and from 1 to {context} fit.")
    prefill(model, prompt[:-1], context)
    token = prompt[-1]
    for _ in range(len(prompt) - 1, context):
        token = int(model.methods["decode"](np.array([[token]])).argmax())
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with a compiled decoder.")
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--context", type=int, default=256, help="the length of the cache")
    parser.add_argument("--chunk", type=int, default=48, help="tokens for each call of prefill")
    parser.add_argument(
        "--weight-dtype", choices=["float32", "float16", "int8", "int4"], default="float32"
    )
    parser.add_argument("--activation-dtype", choices=["float32", "int8"], default="float32")
    parser.add_argument("--save", metavar="DIR", help="also save the C library here")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not 0 < len(prompt) <= options.context:
        parser.error(f"the prompt has {len(prompt)} tokens, and from 1 to {options.context} fit")
    decoder = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    source = methods(decoder, options.context, options.chunk)
    dtypes = {"weight_dtype": options.weight_dtype, "activation_dtype": options.activation_dtype}
    model = rushlight.compile(source, name="decoder", **dtypes)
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

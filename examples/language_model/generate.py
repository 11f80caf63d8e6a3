"""Generates text with a Hugging Face decoder that is compiled to C.

python -m examples.language_model.generate HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time"
"""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

import rushlight


def compile_decoder(
    decoder: PreTrainedModel, context: int, chunk: int, **options
) -> rushlight.Model:
    """One method, which takes from one token to `chunk`, and gives the logits after the last."""
    cache = StaticCache(config=decoder.eval().config, max_cache_len=context)

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        return decoder(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1).logits[0, 0]

    length = torch.export.Dim("length", max=min(chunk, context))
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    return rushlight.compile(forward, (tokens,), dynamic_shapes=({1: length},), **options)


def prefill(model: rushlight.Model, tokens: Sequence[int]) -> np.ndarray:
    """Starts the cache afresh with any number of tokens that fits, and gives the next logits."""
    model.reset()
    chunk = model.default_method.signature.tensor_inputs[0].shape[1]
    return model.run([np.array([tokens[at : at + chunk]]) for at in range(0, len(tokens), chunk)])[
        -1
    ]


def generate(model: rushlight.Model, prompt: Sequence[int], context: int) -> Iterator[int]:
    """Greedy tokens, until the cache is full."""
    if not 0 < len(prompt) <= context:
        raise ValueError(f"The prompt has {len(prompt)} tokens, and from 1 to {context} fit.")
    yield (token := int(prefill(model, prompt).argmax()))
    for _ in range(len(prompt), context):
        yield (token := int(model(np.array([[token]])).argmax()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with a compiled decoder.")
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--context", type=int, default=256, help="the length of the cache")
    parser.add_argument("--chunk", type=int, default=128, help="the most tokens in one call")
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
    dtypes = {"weight_dtype": options.weight_dtype, "activation_dtype": options.activation_dtype}
    model = compile_decoder(decoder, options.context, options.chunk, name="decoder", **dtypes)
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

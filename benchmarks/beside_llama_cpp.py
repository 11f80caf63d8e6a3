"""A decoder with narrow weights on rushlight and on llama.cpp, which take turns in one run.

python -m benchmarks.beside_llama_cpp [NAME]
"""

import argparse
import ctypes
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from benchmarks import language_models as decoders
from benchmarks.language_models import CHUNK, CONTEXT, PROMPT_TOKENS
from examples.language_model import generate as example

TURNS = 7
FORMATS = {"int4": "Q4_0", "int8": "Q8_0"}


@dataclass
class Decoder:
    prefill: Callable[[list[int]], object]
    """Starts afresh, and goes as far as the logits after the last token."""
    step: Callable[[int], np.ndarray]
    weight_bytes: int


def write_gguf(decoder: torch.nn.Module, path: Path) -> None:
    """In float32, and without a tokenizer."""
    config, file = decoder.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in decoder.named_parameters():
        array = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        file.add_tensor(names.get_name(name, [".weight"]), array)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def on_llama_cpp(exact: Path, format_name: str, threads: int) -> Decoder:
    path = exact.with_stem(f"{format_name}-{threads}")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format_name}")
    if llama_cpp.llama_model_quantize(bytes(exact), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise to {format_name}")
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, threads, threads
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run(*tokens: int) -> np.ndarray:
        held = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(held, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,))

    def prefill(tokens: list[int]) -> np.ndarray:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        return run(*tokens)

    return Decoder(prefill, run, path.stat().st_size)


def on_rushlight(decoder: torch.nn.Module, weight_dtype: str, threads: int) -> Decoder:
    dtypes = {"weight_dtype": weight_dtype, "activation_dtype": "int8"}
    model = example.compile_decoder(decoder, CONTEXT, CHUNK, threads=threads, **dtypes)
    prefill = partial(example.prefill, model)
    return Decoder(prefill, lambda token: model(np.array([[token]])), model.report.weight_bytes)


def divergence(tool: Decoder, tokens: list[int], exact: torch.Tensor) -> float:
    logits = [np.array(tool.prefill(tokens[:1])), *(np.array(tool.step(t)) for t in tokens[1:])]
    return decoders.divergence(torch.from_numpy(np.stack(logits)), exact)


def milliseconds(tool: Decoder, tokens: list[int]) -> tuple[float, float]:
    """For the prompt, and for one token after it."""
    prefill = decoders.fastest(lambda: tool.prefill(tokens[:PROMPT_TOKENS]), 1)
    return prefill, decoders.decode_time(lambda token, _: tool.step(token), tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a Llama decoder beside llama.cpp.")
    parser.add_argument("name", nargs="?", default=decoders.NAMES[1])
    llama_cpp.llama_backend_init()
    decoder, tokens = decoders.load(parser.parse_args().name)
    exact, tools = decoder(torch.tensor([tokens])).logits[0], {}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(decoder, path := Path(folder, "float32.gguf"))
        for dtype, format_name in FORMATS.items():
            for threads in (1, 2):
                tools[f"rushlight, {dtype}", threads] = on_rushlight(decoder, dtype, threads)
                tools[f"llama.cpp, {format_name}", threads] = on_llama_cpp(
                    path, format_name, threads
                )
    turns = [[milliseconds(tool, tokens) for tool in tools.values()] for _ in range(TURNS)]
    print("| Run by | Threads | Prefill, ms | Decode, ms | KL | Weights, MB |")
    for ((name, threads), tool), times in zip(tools.items(), np.min(turns, 0), strict=True):
        size, error = tool.weight_bytes / 1e6, divergence(tool, tokens, exact)
        print(
            f"| {name} | {threads} | {times[0]:.0f} | {times[1]:.1f} | {error:.3f} | {size:.1f} |"
        )


if __name__ == "__main__":
    main()

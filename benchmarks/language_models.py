"""Published decoders on rushlight, eager PyTorch and ExecuTorch with XNNPACK, on one thread.

python -m benchmarks.language_models [--no-executorch] [NAME ...]
"""

import argparse
import itertools
import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.language_model import generate as example

NAMES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONTEXT, CHUNK, PROMPT_TOKENS, NEW_TOKENS = 256, 128, 96, 32
TEXT = " ".join(topics["objects"].split())  # English prose from Python's own reference manual
DTYPES = {  # of the weights, and of the activations
    **{dtype: (dtype, "float32") for dtype in ("float32", "float16", "int8", "int4")},
    **{f"{dtype}*int8": (dtype, "int8") for dtype in ("int8", "int4")},
}


def fastest(work: Callable[[], object], passes: int = 3) -> float:
    """Milliseconds."""
    times = []
    for _ in range(passes):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def load(name: str) -> tuple[torch.nn.Module, list[int]]:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT[:3000])[:CONTEXT]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), tokens


def decode_time(step: Callable[[int, int], object], tokens: list[int]) -> float:
    """The median over the positions that follow the prompt."""
    positions = range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS)
    return float(np.median([fastest(lambda p=p: step(tokens[p], p), 1) for p in positions]))


def perplexity(logits: torch.Tensor, tokens: list[int]) -> float:
    return math.exp(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))


def divergence(logits: torch.Tensor, exact: torch.Tensor) -> float:
    """The mean Kullback-Leibler divergence of each next token's distribution from the exact one."""
    mine, theirs = logits.log_softmax(-1), exact.log_softmax(-1)
    return float((theirs.exp() * (theirs - mine)).sum(-1).mean())


def eager(name: str) -> dict:
    decoder, tokens = load(name)
    prompt = torch.tensor([tokens[:PROMPT_TOKENS]])
    cache = decoder(prompt).past_key_values
    greedy = prompt
    for _ in range(NEW_TOKENS):
        greedy = torch.cat([greedy, decoder(greedy, logits_to_keep=1).logits.argmax(-1)], 1)
    return {
        "decode ms": decode_time(
            lambda t, _: decoder(torch.tensor([[t]]), past_key_values=cache), tokens
        ),
        "prefill ms": fastest(lambda: decoder(prompt, logits_to_keep=1)),
        "perplexity": perplexity(decoder(torch.tensor([tokens])).logits[0], tokens),
        "weights MB": sum(p.nbytes for p in decoder.parameters()) / 1e6,
        "greedy": greedy[0, PROMPT_TOKENS:].tolist(),
    }


def executorch(name: str) -> dict:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.extension.pybindings import portable_lib
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    decoder, tokens = load(name)
    portable_lib._unsafe_reset_threadpool(1)
    decoder.generation_config.use_cache = True
    decoder.generation_config.cache_implementation = "static"
    cached = TorchExportableModuleWithStaticCache(decoder, batch_size=1, max_cache_len=CONTEXT)
    arguments = {"input_ids": torch.tensor([[0]]), "cache_position": torch.tensor([0])}
    program = torch.export.export(cached, (), arguments, strict=True)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    buffer = lowered.to_executorch().buffer
    loaded = portable_lib._load_for_executorch_from_buffer(buffer)
    return {
        "decode ms": decode_time(
            lambda t, p: loaded.forward((torch.tensor([[t]]), torch.tensor([p]))), tokens
        )
    }


def compiled(name: str, weight_dtype: str, activation_dtype: str) -> dict:
    decoder, tokens = load(name)
    dtypes = {"weight_dtype": weight_dtype, "activation_dtype": activation_dtype}
    start = time.perf_counter()
    model = example.compile_decoder(decoder, CONTEXT, CHUNK, **dtypes)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def step(token: int, position: int) -> np.ndarray:
        return model(np.array([[token]]))

    made = example.generate(model, tokens[:PROMPT_TOKENS], CONTEXT)
    greedy = list(itertools.islice(made, NEW_TOKENS))
    model.reset()
    logits = np.stack([step(token, position) for position, token in enumerate(tokens)])
    example.prefill(model, tokens[:PROMPT_TOKENS])
    return {
        "decode ms": decode_time(step, tokens),
        "prefill ms": fastest(lambda: example.prefill(model, tokens[:PROMPT_TOKENS])),
        "perplexity": perplexity(torch.from_numpy(logits), tokens),
        "KL": divergence(torch.from_numpy(logits), decoder(torch.tensor([tokens])).logits[0]),
        "weights MB": model.report.weight_bytes / 1e6,
        "state MB": model.report.state_bytes / 1e6,
        "scratch MB": model.report.scratch_bytes / 1e6,
        "compile s": seconds,
        "peak MB": peak * 1024 / 1e6,
        "greedy": greedy,
    }


def apart(function: Callable[..., dict], *arguments: str) -> dict:
    """In a process of its own, so that its peak of memory is its own too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description="Times published decoders.")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--no-executorch", action="store_true", help="it takes minutes to lower")
    options = parser.parse_args()
    for name in options.names:
        rows = {"eager": apart(eager, name)}
        expected = rows["eager"].pop("greedy")
        if not options.no_executorch:
            rows["executorch+xnnpack"] = apart(executorch, name)
        for label, dtypes in DTYPES.items():
            row = rows[f"rushlight {label}"] = apart(compiled, name, *dtypes)
            row["same greedy tokens"] = sum(map(int.__eq__, row.pop("greedy"), expected))
        print(name)
        for tool, row in rows.items():
            print(
                f"  {tool:19}",
                ", ".join(f"{key} {value:.4g}" for key, value in row.items()),
                flush=True,
            )
        if rows["rushlight float32"]["same greedy tokens"] != NEW_TOKENS:
            raise SystemExit(f"{name}: the float32 tokens differ from eager PyTorch's")


if __name__ == "__main__":
    main()

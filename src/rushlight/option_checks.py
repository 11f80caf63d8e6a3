"""Checks the options of `compile`, alone and together. A refusal names the option."""

from collections.abc import Mapping, Sequence
from typing import Any

from rushlight.bundle import tosa
from rushlight.c.passes.legalize_groups import has_narrow_products
from rushlight.custom_kernels import CKernel
from rushlight.errors import RushlightError, checked_path
from rushlight.ir.program import Program
from rushlight.runtime.selection import host_target
from rushlight.targets import TARGETS, Target
from rushlight.tosa.devices import Npu, npu_named

_MOST_THREADS = 1024


def target_named(name: str) -> Target:
    if name == "host":
        return host_target()
    if not isinstance(name, str) or name not in TARGETS:
        raise RushlightError(
            f"There is no target {name!r}. Choose from: host, {', '.join(TARGETS)}, tosa."
        )
    return TARGETS[name]


def check_threads(threads: int, target: Target | None) -> None:
    if type(threads) is not int or not 1 <= threads <= _MOST_THREADS:
        raise RushlightError(
            f"threads must be an integer from 1 to {_MOST_THREADS}, and got {threads!r}."
        )
    if threads > 1 and target is None:
        raise RushlightError(
            f"threads={threads} applies to C, and the device decides how TOSA runs. Leave it out."
        )
    if threads > 1 and target and target.is_webassembly:
        raise RushlightError(
            f"threads={threads} does not go with the target {target.name}, whose module has one "
            "thread. Leave it out, and run several models in workers."
        )
    if threads > 1 and target and target.cross and target.cross.board:
        raise RushlightError(
            f"threads={threads} needs several cores, and the target {target.name} is one. "
            "Leave it out, or choose the target c and give the context your own parallel_for."
        )


def check_narrow_weights(program: Program, weight_dtype: str) -> None:
    if weight_dtype not in ("int8", "int4") and not has_narrow_products(program):
        raise RushlightError(
            f"activation_dtype='int8' needs int8 or int4 weights, and these are {weight_dtype}. "
            "Add weight_dtype='int8' or 'int4' (--weight-dtype), or leave it out."
        )


def chosen_npu(
    name: str | None, system: str | None, memory_mode: str | None, config: Any
) -> Npu | None:
    if name is not None:
        path = None if config is None else checked_path(config, "vela_config")
        return npu_named(name, system, memory_mode, path)
    if (system, memory_mode, config) != (None, None, None):
        raise RushlightError("vela_system, vela_memory_mode and vela_config need an NPU in vela.")
    return None


def check_route(target: str, delegate: str | None, vela: str | None) -> None:
    if delegate not in (None, "tosa"):
        raise RushlightError(f"There is no delegate {delegate!r}. The only one is 'tosa'.")
    if delegate and target == tosa.TARGET:
        raise RushlightError("A delegate needs a C target. The target tosa takes the whole model.")
    if delegate and target in TARGETS and TARGETS[target].is_webassembly:
        raise RushlightError(f"A delegate needs a hook, which the target {target} cannot import.")
    if vela is not None and not delegate and target != tosa.TARGET:
        raise RushlightError("Vela compiles TOSA, so choose the target tosa or the delegate tosa.")


def check_tosa_options(
    delegate: str | None,
    npu: Npu | None,
    kernels: Sequence[CKernel],
    weights: str | None,
    dtypes: Mapping[str, str],
    max_ram: int | None,
) -> None:
    """Refuses each option that would have no effect on the TOSA files."""
    for option, dtype in dtypes.items():
        if dtype != "float32":
            raise RushlightError(
                f"{option}={dtype!r} applies to C, and TOSA keeps each tensor in the "
                "type of its layer. Leave it out, or get int8 layers from quantize (--int8)."
            )
    if max_ram is not None and npu is None:
        raise RushlightError(
            "max_ram cannot be checked, because the device decides how much memory TOSA needs. "
            "Leave it out, or name an NPU with vela."
        )
    if not delegate and weights == "external":
        raise RushlightError(
            "weights='external' applies to C, and a TOSA file holds its own weights. Leave it out."
        )
    if not delegate and kernels:
        raise RushlightError(
            "The target tosa has no C, so it cannot call kernels. "
            "Choose a C target with delegate='tosa'."
        )

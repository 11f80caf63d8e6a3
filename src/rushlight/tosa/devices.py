"""What each NPU takes, as Vela 5.2 documents it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from rushlight.errors import RushlightError
from rushlight.ir.types import BOOL, FLOAT32, INT32
from rushlight.tosa.graph import BasicBlock, Operator, Problems

_WIDEST_STRIDE = 3
_NOT_ON_U55 = {
    "control flow": "COND_IF WHILE_LOOP",
    "comparisons": "EQUAL GREATER GREATER_EQUAL SELECT",
    "logic": "LOGICAL_AND LOGICAL_OR LOGICAL_XOR LOGICAL_NOT REDUCE_ALL REDUCE_ANY",
    "bitwise operators": "BITWISE_AND BITWISE_OR BITWISE_XOR BITWISE_NOT",
    "division": "INTDIV",
    "gather": "GATHER",
    "scatter": "SCATTER",
}


def uses_float(operator: Operator) -> bool:
    return any(tensor.dtype == FLOAT32 for tensor in (*operator.inputs, *operator.outputs))


def _unsupported_on_u85(operator: Operator) -> str | None:
    return "float" if uses_float(operator) else None


def _unsupported_on_u55(operator: Operator) -> str | None:
    name, attributes, x = operator.name, operator.attributes, operator.inputs[0]
    for family, names in _NOT_ON_U55.items():
        if name in names.split():
            return family
    if any(tensor.dtype == BOOL for tensor in (*operator.inputs, *operator.outputs)):
        return "bool"
    if unsupported := _unsupported_on_u85(operator):
        return unsupported
    if max(attributes.get("stride", [1])) > _WIDEST_STRIDE:
        return f"strides above {_WIDEST_STRIDE}"
    if name in ("CAST", "REVERSE", "REDUCE_MAX", "REDUCE_MIN") and x.dtype == INT32:
        return f"{name} from int32"
    if name == "ARITHMETIC_RIGHT_SHIFT" and not attributes["round"]:
        return "shift that rounds down"
    if name == "ARGMAX" and (x.shape[attributes["axis"]] > 127 or prod(x.shape) > 2**16):
        return "ARGMAX of more than 127 values"
    if name.endswith("CONV2D") and any(tensor.data is None for tensor in operator.inputs[1:]):
        return "convolution whose weights vary"
    return None


@dataclass(frozen=True)
class Npu:
    name: str
    """Vela's name for the accelerator's configuration."""
    unsupported: Callable[[Operator], str | None]
    system: str
    memory_mode: str
    """With `system`, a section of the `vela.ini` that comes with Vela, or of `config`."""
    config: Path | None = None
    saves_memory: bool = False
    """Whether Vela aims for the least SRAM, and not for speed."""

    @property
    def family(self) -> str:
        return self.name.rpartition("-")[0].title()

    def problems(self, main: BasicBlock) -> Problems:
        found = ((operator, self.unsupported(operator)) for operator in main.walk())
        return [(each.origin, f"{self.family} has no {what}") for each, what in found if what]


_FAMILIES = (
    ("u55", (32, 64, 128, 256), _unsupported_on_u55, "Ethos_U55_High_End_Embedded"),
    ("u65", (256, 512), _unsupported_on_u55, "Ethos_U65_Embedded"),
    ("u85", (128, 256, 512, 1024, 2048), _unsupported_on_u85, "Ethos_U85_SYS_Flash_High"),
)
NPUS: Mapping[str, Npu] = {
    f"ethos-{family}-{size}": Npu(f"ethos-{family}-{size}", unsupported, system, "Shared_Sram")
    for family, sizes, unsupported, system in _FAMILIES
    for size in sizes
}


def npu_named(name: str, system: str | None, memory_mode: str | None, config: Path | None) -> Npu:
    """Looks up an NPU. `system`, `memory_mode` and `config` replace its defaults if given."""
    if not isinstance(name, str) or name not in NPUS:
        raise RushlightError(f"Vela knows no NPU {name!r}. Choose from: {', '.join(NPUS)}.")
    if config and not config.is_file():
        raise RushlightError(f"vela_config names {config}, which is not a file.")
    npu = replace(NPUS[name], config=config)
    return replace(npu, system=system or npu.system, memory_mode=memory_mode or npu.memory_mode)

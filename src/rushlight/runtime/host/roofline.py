"""The roofline model of this core: its peak rates of arithmetic and of reading memory."""

import ctypes
import timeit
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from rushlight.bundle.report import KernelUse
from rushlight.c.emit.build_files import C_FLAGS, with_includes
from rushlight.runtime.build.toolchain import LIBRARY_SUFFIX, build, host_compiler
from rushlight.runtime.runner import aligned_bytes
from rushlight.targets import Target

_CHAINS = 12
_ROUNDS = 200_000
_BYTES_PER_TRIAL = 32 << 20


@dataclass(frozen=True)
class Roofline:
    multiply_adds_per_microsecond: float
    bytes_per_microsecond: float

    def floor(self, kernel: KernelUse) -> float:
        """Microseconds for the kernel's arithmetic or for one pass over its weights, if longer."""
        arithmetic = kernel.multiply_adds / self.multiply_adds_per_microsecond
        return max(arithmetic, kernel.weight_bytes / self.bytes_per_microsecond)


def measure_roofline(target: Target, working_bytes: int) -> Roofline:
    """Measures both rates. `working_bytes` decides which level of cache is read."""
    sources = {
        "roofline.c": files(__package__).joinpath("roofline.c").read_bytes(),
        **{name: text.encode() for name, text in with_includes([target.header]).items()},
    }
    flags = [*C_FLAGS, *target.flags, "-shared", "-fPIC", "-include", target.header, "roofline.c"]
    library = ctypes.CDLL(str(build(host_compiler(), flags, sources, LIBRARY_SUFFIX)))

    def microseconds(function: str, *arguments: object) -> float:
        return 1e6 * min(timeit.repeat(lambda: library[function](*arguments), number=1, repeat=9))

    data = aligned_bytes(max(working_bytes, 4096) // 4096 * 4096).view(np.float32)
    data[...] = 1.0
    rounds = max(_BYTES_PER_TRIAL // data.nbytes, 1)
    sizes = ctypes.c_size_t(data.size), ctypes.c_size_t(rounds)
    reading = microseconds("rl_read", ctypes.c_void_p(data.ctypes.data), *sizes)
    arithmetic = microseconds("rl_multiply_add", ctypes.c_size_t(_ROUNDS), ctypes.c_float(0.5))
    return Roofline(_ROUNDS * _CHAINS * target.lanes / arithmetic, rounds * data.nbytes / reading)

"""Chooses the generator for a kernel."""

from math import prod

from rushlight.c.index.expression import Apply, Reduction, walk
from rushlight.c.kernels.attention import build_attention
from rushlight.c.kernels.elements import limit_of
from rushlight.c.kernels.fft import build_fft
from rushlight.c.kernels.gemm import build_gemm
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.pointwise import build_assertion, build_scan, build_stores
from rushlight.c.kernels.repack import build_repack
from rushlight.c.kernels.sort import build_sort
from rushlight.c.schedule.steps import Assertion, Attend, Compute, Fft, Repack, Sort
from rushlight.targets import Target

Generated = Compute | Assertion | Attend | Sort | Fft | Repack


def build_kernel(work: Generated, target: Target) -> KernelBuilder:
    b = KernelBuilder(target)
    for variable, stop in () if isinstance(work, Sort | Repack) else work.limits:
        b.limits[variable] = limit_of(b, stop, variable.stop)
    match work:
        case Repack():
            build_repack(b, work)
        case Assertion():
            build_assertion(b, work)
        case Attend():
            build_attention(b, work)
        case Sort():
            build_sort(b, work)
        case Fft():
            build_fft(b, work)
        case Compute() if work.gemms:
            build_gemm(b, work)
        case Compute(scan=str(function)):
            build_scan(b, work, function)
        case Compute():
            build_stores(b, work)
    return b


def family_of(work: Generated) -> str:
    """The word for what a kernel does, which starts its name."""
    if not isinstance(work, Compute):
        words = {Assertion: "check", Attend: "attention"}
        return words.get(type(work), type(work).__name__.lower())
    if work.gemms:
        geometry = work.gemms[0].geometry
        if geometry.depthwise:
            return "depthwise"
        if geometry.taps > 1:
            return "convolution"
        return "matmul" if prod(geometry.shape[:3]) > 1 else "matvec"
    if work.scan:
        return "scan"
    nodes = list(walk(work.element))
    if any(isinstance(node, Reduction) for node in nodes):
        return "reduce"
    if any(isinstance(node, Apply) for node in nodes):
        return "pointwise"
    return "copy" if len(nodes) > 1 else "fill"

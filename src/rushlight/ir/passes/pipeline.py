"""The passes that serve every back end."""

from rushlight.dump import NO_DUMP, Dump
from rushlight.ir.passes.absorb_padding import absorb_padding
from rushlight.ir.passes.annotate_ports import annotate_ports
from rushlight.ir.passes.channels_last import choose_layouts
from rushlight.ir.passes.fold_scales import fold_scales
from rushlight.ir.passes.lower_quantized import lower_quantized
from rushlight.ir.passes.narrow_carries import narrow_carries
from rushlight.ir.passes.prune_regions import prune_regions
from rushlight.ir.passes.trim_windows import trim_windows
from rushlight.ir.program import Program
from rushlight.ir.rewrite import run_passes

PASSES = (
    prune_regions,
    annotate_ports,
    narrow_carries,
    lower_quantized,
    choose_layouts,
    fold_scales,
    absorb_padding,
    trim_windows,
)


def optimise(program: Program, dump: Dump = NO_DUMP) -> Program:
    return run_passes(program, PASSES, dump)

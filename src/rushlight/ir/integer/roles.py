"""What can be computed in integers. `quantize` and the pass `lower_quantized` share this table.

`quantize` looks up ATen operators, to decide where to put codes. The pass looks up the operations
that those become, to decide how to compute them.
"""

from dataclasses import dataclass
from enum import Enum, auto

from rushlight.ir import kinds
from rushlight.ir.kinds import Elementwise, Pool, Reduce
from rushlight.ir.traits import Trait, has_trait


class Role(Enum):
    FLOAT = auto()
    """Has no integer form."""
    PRODUCT = auto()
    EMBEDDING = auto()
    ATTENTION = auto()
    """Computes in float, from an int8 cache."""
    MOVE = auto()
    """Rearranges or picks elements, so its operands and result can share one scale."""
    CLAMP = auto()
    ADD = auto()
    SCALE = auto()
    """Multiplies by a constant."""
    MULTIPLY = auto()
    TOTAL = auto()
    """Sums along axes or over windows."""
    TABLE = auto()
    """Is a function of one element, which becomes a look-up table."""
    STEEP = auto()
    """Is such a function that magnifies rounding, so it is a table only where no float may stay."""
    SOFTMAX = auto()
    DECISION = auto()
    """Compares, and gives a bool or an index."""


@dataclass(frozen=True)
class _Members:
    operators: str
    """The names of ATen operators."""
    operations: tuple[tuple[type, str | None], ...] = ()
    """Kinds of the IR, each with its function if it has one."""
    traits: Trait = Trait(0)  # noqa: RUF009
    """Any other kind that has one of these."""


def _functions(*names: str) -> tuple[tuple[type, str], ...]:
    return tuple((Elementwise, name) for name in names)


MEMBERS = {
    Role.PRODUCT: _Members(
        "addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
        "convolution linear matmul mm mv",
        traits=Trait.CONTRACTION,
    ),
    Role.EMBEDDING: _Members("embedding"),
    Role.ATTENTION: _Members("scaled_dot_product_attention", ((kinds.Attention, None),)),
    Role.MOVE: _Members(
        "adaptive_max_pool1d adaptive_max_pool2d alias amax amin cat channel_shuffle chunk clone "
        "concat concatenate constant_pad_nd contiguous copy detach dropout expand expand_as "
        "flatten flip gather index index_copy index_put index_select masked_fill max_pool1d "
        "max_pool2d max_pool2d_with_indices max_pool3d maximum minimum movedim mT narrow numpy_T "
        "pad permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat "
        "repeat_interleave replication_pad1d replication_pad2d reshape roll select select_scatter "
        "slice slice_scatter split split_with_sizes squeeze stack swapaxes t tile transpose unbind "
        "unflatten unfold unsqueeze upsample_nearest1d upsample_nearest2d view view_as where "
        "to type_as _to_copy _unsafe_view",
        (
            (Elementwise, "select"),
            (Pool, "maximum"),
            (Reduce, "maximum"),
            (Reduce, "minimum"),
            (kinds.UpdateSlice, None),
            (kinds.Scatter, None),
        ),
        Trait.VIEW | Trait.GATHER | Trait.JOIN,
    ),
    Role.CLAMP: _Members(
        "clamp clamp_max clamp_min clip hardtanh relu relu6", _functions("maximum", "minimum")
    ),
    Role.ADD: _Members("add rsub sub", _functions("add", "subtract")),
    Role.SCALE: _Members(
        "batch_norm div neg _native_batch_norm_legit_no_training", _functions("divide", "negate")
    ),
    Role.MULTIPLY: _Members("mul pow square", _functions("multiply")),
    Role.TOTAL: _Members(
        "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d avg_pool3d mean sum "
        "_adaptive_avg_pool2d",
        ((Reduce, "add"), (Pool, "add")),
    ),
    Role.TABLE: _Members(
        "abs celu elu gelu hardsigmoid hardswish leaky_relu log_sigmoid mish prelu selu sigmoid "
        "silu softplus tanh",
        traits=Trait.POINTWISE,
    ),
    Role.STEEP: _Members(
        "asinh atan cos cosh erf exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sin sinh sqrt"
    ),
    Role.SOFTMAX: _Members("softmax _softmax", ((kinds.Softmax, None),)),
    Role.DECISION: _Members(
        "argmax argmin eq ge gt le lt ne",
        (
            *_functions("equal", "less", "less_equal"),
            (kinds.ArgReduce, "maximum"),
            (kinds.ArgReduce, "minimum"),
        ),
    ),
}
_BY_OPERATOR = {f"aten::{n}": role for role, m in MEMBERS.items() for n in m.operators.split()}
_BY_OPERATION = {key: role for role, members in MEMBERS.items() for key in members.operations}


def role_of_operator(name: str) -> Role:
    """`name` is as `aten::add`. The copying form of a view has the role of the view."""
    return _BY_OPERATOR.get(name) or _BY_OPERATOR.get(name.removesuffix("_copy"), Role.FLOAT)


def role_of_kind(kind: kinds.Kind) -> Role:
    function = kind.combine if isinstance(kind, kinds.Scatter) else getattr(kind, "function", None)
    by_trait = (role for role, members in MEMBERS.items() if has_trait(kind, members.traits))
    return _BY_OPERATION.get((type(kind), function)) or next(by_trait, Role.FLOAT)

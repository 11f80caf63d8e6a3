"""Lowers an index expression to loop IR that computes one element, or a vector of elements."""

from collections.abc import Callable
from functools import partial

from rushlight.c.index.expression import (
    ZERO,
    Apply,
    Computed,
    Expression,
    Index,
    Iota,
    Literal,
    Load,
    Node,
    Reduction,
    Variable,
    When,
    as_index,
    substitute,
    walk,
)
from rushlight.c.kernels.accumulators import Accumulators, identity, splat
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Let, Local, Store, call, offset_of
from rushlight.c.kernels.loop_nest import Lanes, Nodes, nest
from rushlight.c.kernels.peepholes import combined
from rushlight.c.kernels.vectorisation import (
    INTEGER_TYPES,
    INTRINSICS,
    looked_up,
    ring_of,
    specialised,
    vector_intrinsic,
    vectorising_pays,
)
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.types import BOOL, FLOAT32, INDEX, INT32, SHORT_NAMES

INTEGER_HEADER = "rushlight_codes.h"
_FEWEST_VECTOR_TERMS = 8
"""So many terms of a reduction are worth a vector, even if they do not fill it."""
_ACROSS_LANES = {
    "add": "v_sum",
    "multiply": "v_product",
    "maximum": "v_largest",
    "minimum": "v_smallest",
}


def resolved(b: KernelBuilder, index: Index) -> Index:
    """The same index, once the parts that depend on data are in locals."""
    parts = walk(index, through=lambda node: () if isinstance(node, Computed) else node.children)
    values: dict[Node, Node] = {
        n.value: scalar(b, n.value) for n in parts if isinstance(n, Computed)
    }
    return substitute(index, values) if values else index


def limit_of(b: KernelBuilder, stop: Expression, most: int) -> Index:
    """Clamps an integer element to between zero and `most`, and returns it as an index."""
    return b.bind(call("idx_minimum", call("idx_maximum", scalar(b, stop), 0), most), 0, most + 1)


def address(b: KernelBuilder, element: Expression) -> Address | Local:
    """A pointer to an element that lies in memory."""
    if isinstance(element, When):
        return _choose(b, element, Form.POINTER, partial(address, b))
    assert isinstance(element, Load)
    return Address(Load(element.dtype, element.source, resolved(b, element.position)))


def _choose(
    b: KernelBuilder, node: When, form: Form, lower: Callable[[Expression], Argument]
) -> Local:
    result = b.let(node.dtype, None, form, mutable=True)
    with b.when(resolved(b, node.index)):
        b.emit(Store(result, lower(node.below)))
    with b.otherwise():
        b.emit(Store(result, lower(node.otherwise)))
    return result


def lower_element(b: KernelBuilder, node: Expression, lanes: Lanes | None) -> Expression:
    return vector(b, node, lanes) if lanes else scalar(b, node)


# ---- One element ----


def scalar(b: KernelBuilder, node: Expression) -> Literal | Local:
    if isinstance(node, Literal | Local):
        return node
    if node not in b.computed:
        b.computed[node] = _scalar(b, node)
    return b.computed[node]


def _scalar(b: KernelBuilder, node: Expression) -> Local:
    match node:
        case Iota(dtype, index):
            return b.let(dtype, Iota(dtype, resolved(b, index)))
        case Load(dtype, source, position):
            return b.let(dtype, Load(dtype, source, resolved(b, position)))
        case Apply(dtype):
            node = combined(node)
            operands = tuple(scalar(b, operand) for operand in node.operands)
            return b.let(dtype, Apply(dtype, specialised(node), operands))
        case When():
            return _choose(b, node, Form.SCALAR, partial(scalar, b))
        case Reduction():
            return _arg_reduce(b, node) if node.locates else _reduce(b, node, None)
    raise InvalidProgram(f"{node} has no loop IR")


def _reduce(b: KernelBuilder, node: Reduction, lanes: Lanes | None) -> Local:
    """With `lanes`, a vector of reductions. Otherwise one, with vectors along its own terms."""
    fewest, has_vectors = min(b.target.lanes, _FEWEST_VECTOR_TERMS), node.dtype == FLOAT32
    if stop := node.stop:
        b.limits[node.over[0]] = b.bind(resolved(b, stop), 1, node.over[0].stop + 1)
        has_vectors = stop % b.target.lanes is ZERO

    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        wide = not lanes and has_vectors and variable.extent >= fewest
        return wide and vectorising_pays(nodes[0], variable)

    totals = Accumulators(b, node)
    with totals.level() as used:
        for (body,), own in nest(b, node.over, (node.body,), totals.loop, vectorises):
            form = Form.VECTOR if lanes or own else Form.SCALAR
            if node.stop and node.dtype == FLOAT32 and (lanes or own or b.target.lanes == 1):
                factors = (lower_element(b, factor, lanes or own) for factor in body.operands)
                b.emit(Store(total := totals.total(form), call("v_fma", *factors, total)))
                continue
            term = lower_element(b, body, lanes or own)
            if own and own.count < b.target.lanes:
                term = b.let(FLOAT32, call("v_keep", term, own.count, totals.start), Form.VECTOR)
            totals.add(term, form)
        if not lanes and Form.VECTOR in used:
            across = _ACROSS_LANES[node.function] if node.dtype == FLOAT32 else "i_sum"
            totals.add(b.let(node.dtype, call(across, used[Form.VECTOR])), Form.SCALAR)
        return totals.total(Form.VECTOR if lanes else Form.SCALAR)


def _arg_reduce(b: KernelBuilder, node: Reduction) -> Local:
    """The position of the first extreme, or of the first NaN."""

    def test(function: str, *operands: Expression) -> Expression:
        return Apply(BOOL, function, operands)

    dtype, nodes = node.body.dtype, (node.body, Iota(INDEX, node.over[0].index))
    best = b.let(dtype, identity(node.function, dtype), mutable=True)
    place = b.let(INDEX, 0, mutable=True)
    for (body, index), _ in nest(b, node.over, nodes, partial(b.loop, parallel=False)):
        x = scalar(b, body)
        # A NaN fails the first test, and passes the second unless the best is one already.
        worse = test("less_equal", *((x, best) if node.function == "maximum" else (best, x)))
        with b.when(test("not", scalar(b, worse)), test("equal", best, best)):
            b.emit(Store(best, x), Store(place, scalar(b, index)))
    return place


# ---- A vector of elements ----


def vector(b: KernelBuilder, node: Expression, lanes: Lanes) -> Local:
    if (node, lanes) not in b.computed:
        if node.dtype in INTEGER_TYPES:
            b.headers.add(INTEGER_HEADER)
        value = _vector(b, node, lanes)
        local = value if isinstance(value, Local) else b.let(node.dtype, value, Form.VECTOR)
        b.computed[node, lanes] = local
    return b.computed[node, lanes]


def _vector(b: KernelBuilder, node: Expression, lanes: Lanes) -> Argument:
    if lanes.variable not in node.variables:
        return splat(scalar(b, node))
    match node:
        case Load() if load := _vector_load(b, node, lanes):
            return load
        case Apply(_, "less", (Iota(_, index), stop)) if (
            index.stride(lanes.variable) == 1 and lanes.variable not in stop.variables
        ):
            return call("m_below", as_index(scalar(b, stop)) - resolved(b, index))
        case Apply(_, _, operands) if name := vector_intrinsic(node):
            return call(name, *(vector(b, operand, lanes) for operand in operands))
        case When(_, index) if lanes.variable not in index.variables:
            return _choose(b, node, Form.VECTOR, lambda side: vector(b, side, lanes))
        case Reduction(dtype, function, locates=False) if function in INTRINSICS.get(dtype, ()):
            if lanes.variable not in (node.stop or ZERO).variables:
                return _reduce(b, node, lanes)
    return _lane_by_lane(b, node, lanes)


def _vector_load(b: KernelBuilder, node: Load, lanes: Lanes) -> Argument:
    stride = node.position.stride(lanes.variable)
    if node.dtype in INTEGER_TYPES and stride == 1:
        return call(f"i_load_{SHORT_NAMES[node.dtype]}", address(b, node), lanes.count)
    if codes := looked_up(node):
        table = Address(Load(node.dtype, node.source, ZERO))
        return call("i_look_up", table, vector(b, codes, lanes))
    if node.dtype != FLOAT32:
        return None
    if stride == 1:
        return load_floats(b, address(b, node), lanes.count)
    if stride is not None:
        return call("v_load_strided", address(b, node), stride, lanes.count)
    if ring := ring_of(node, lanes.variable):
        start = Index(((ring, 1),), 0)
        base = address(b, Load(node.dtype, node.source, node.position - start))
        return call("v_load_ring", base, resolved(b, start), ring.divisor, lanes.count)
    return None


def load_floats(b: KernelBuilder, pointer: Argument, count: int) -> Argument:
    return (
        call("v_load", pointer) if count >= b.target.lanes else call("v_load_part", pointer, count)
    )


def _lane_by_lane(b: KernelBuilder, node: Expression, lanes: Lanes) -> Argument:
    variable, dtype = lanes.variable, INT32 if node.dtype in INTEGER_TYPES else FLOAT32
    b.emit(Let(array := b.local(dtype, Form.SCALAR, b.target.lanes, "lanes"), 0, mutable=True))
    with b.each(lanes.count, parallel=False) as lane:
        at = b.bind(variable.index + lane, variable.start, variable.stop)
        element = scalar(b, substitute(node, {variable: at}))
        b.emit(Store(Load(dtype, array, lane), element))
    loaded = call("v_load" if dtype == FLOAT32 else "i_read_i32", offset_of(array, ZERO))
    return call("m_from_floats", loaded) if node.dtype == BOOL else loaded

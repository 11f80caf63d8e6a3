"""Gives each method whose sizes vary its interface, and a body with static shapes.

    forward(%x: f32[2,n]):      ->     forward(%n: i32[], %x: f32[2,64]):
      yield (exp %x)                     %1 = unpack %x, 2, (guard %n)
                                         yield (pack (exp %1), 2, %n)

A caller's tensors are packed at their actual size. A method's variants take the same arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rushlight.errors import Origin, RushlightError
from rushlight.ir import kinds
from rushlight.ir.interface import Formula, Port, Signature
from rushlight.ir.passes.pad_to_bounds import Padder
from rushlight.ir.program import Method, Program, Value, types_of
from rushlight.ir.sizes import ARITHMETIC, Named, at_bounds, fold, names_in, varies
from rushlight.ir.types import INDEX


def with_static_shapes(program: Program) -> Program:
    if not any(map(_has_sizes, program.methods)):
        return program
    padder, public = Padder(), {m.name: m for m in program.methods if not m.variant}
    methods = []
    for method in program.methods:
        family = method.variant.method if method.variant else method.name
        variants = (m.variant for m in program.methods if m.variant and m.variant.method == family)
        ends = [each for variant in variants for each in variant.fixed]
        methods.append(_Interface(public[family].signature, ends).method(padder, method))
    return replace(program, methods=tuple(methods))


def _has_sizes(method: Method) -> bool:
    declares = (isinstance(each.kind, kinds.Declare) for each in method.body.walk())
    return any(varies(value.shape) for value in method.inputs) or any(declares)


def _widened(named: Named, ends: Sequence[tuple[str, int]]) -> Named:
    sizes = [named.low, named.high, *(size for name, size in ends if name == named.name)]
    return replace(named, low=min(sizes), high=max(sizes))


def _substituted(size: int, value: Callable[[Named], int]) -> int:
    return fold(size, value, lambda function, x, y: ARITHMETIC[function](x, y), lambda n: n)


class _Interface:
    """The ports that a method and its variants share. `ends` has the sizes that variants fix."""

    def __init__(self, traced: Signature, ends: Sequence[tuple[str, int]]) -> None:
        self.traced = traced
        names = dict.fromkeys(names_in(size for port in traced.inputs for size in port.shape))
        self.given = {each: _widened(each, ends) for each in names}
        lengths = (size for port in traced.outputs for size in port.shape)
        found = dict.fromkeys(size for size in lengths if set(names_in([size])) - names.keys())
        taken = {port.name for port in traced.ports} | {n.name for n in names}
        spare = (f"count{n or ''}" for n in range(len(found) + len(taken)))
        self.found = dict(zip(found, (name for name in spare if name not in taken), strict=False))
        """The name of each length of a result that depends on data."""

    @property
    def signature(self) -> Signature:
        given = (_size_port(each.name, each.low, each.high) for each in self.given.values())
        found = (_size_port(name, 0, *at_bounds([size])) for size, name in self.found.items())
        return replace(
            self.traced,
            inputs=(*given, *map(self.port, self.traced.inputs)),
            outputs=(*map(self.port, self.traced.outputs), *found),
        )

    def port(self, port: Port) -> Port:
        if not varies(port.shape):
            return port
        lengths = tuple(map(self.formula, port.shape))
        return replace(port, shape=self.bounds(port), lengths=lengths)

    def bounds(self, port: Port) -> tuple[int, ...]:
        return at_bounds(
            _substituted(size, lambda n: self.given.get(n, n).size) for size in port.shape
        )

    def formula(self, size: int) -> Formula:
        if size in self.found:
            return Formula(self.found[size])
        formula = fold(size, lambda n: Formula(n.name), lambda f, *xs: Formula(f, xs), Formula)
        return replace(formula, text=repr(size) if formula.operands else "")

    def method(self, padder: Padder, method: Method) -> Method:
        b, signature, traced = padder.b, self.signature, self.traced
        lengths_found = self.found_lengths(method)

        def body(*parameters: Value) -> list[Value]:
            sizes, carried = parameters[: len(self.given)], list(parameters[len(self.given) :])
            b.origin = Origin()
            for (named, allowed), size in zip(self.given.items(), sizes, strict=True):
                what = f"the size `{named.name}`"
                padder.counts[named] = padder.declare(allowed, size, "size", what)
            arguments = carried.copy()
            for number, (port, own) in enumerate(zip(traced.inputs, method.inputs, strict=True)):
                if varies(port.shape):
                    lengths = map(padder.count, own.shape)
                    unpack = kinds.Unpack(at_bounds(own.shape))
                    arguments[number] = b.emit(unpack, carried[number], *lengths)
            results, b.origin = padder.inline(method.body, arguments), Origin()
            for number, port in enumerate((*traced.outputs, *traced.inputs)):
                if number >= len(traced.outputs) and not port.mutated:
                    results[number] = carried[number - len(traced.outputs)]
                elif varies(port.shape):
                    lengths = map(padder.count, method.body.results[number].shape)
                    pack = kinds.Pack(self.bounds(port), port.name)
                    results[number] = b.emit(pack, results[number], *lengths)
            found = (padder.count(lengths_found[size]) for size in self.found)
            split = len(traced.outputs)
            return [*results[:split], *found, *sizes, *results[split:]]

        types = [*(port.type for port in signature.inputs), *types_of(method.states)]
        return replace(
            method, signature=replace(signature, name=method.name), body=b.region(types, body)
        )

    def found_lengths(self, method: Method) -> Mapping[int, int]:
        """This method's form of each data-dependent length. Refuses a variant that differs."""
        fixed = dict(method.variant.fixed if method.variant else ())
        lengths_found: dict[int, int] = {}
        own = {each.name: each for each in names_in(n for v in method.inputs for n in v.shape)}

        def value(named: Named) -> int:
            return fixed.get(named.name, own.get(named.name, named).size)

        def fits(size: int, length: int) -> bool:
            if size not in self.found:
                return _substituted(size, value) == length
            is_within = at_bounds([length]) <= at_bounds([size])
            return lengths_found.setdefault(size, length) == length and is_within

        forms = (
            [(p.dtype, len(p.shape), p.mutated) for p in each.ports]
            for each in (self.traced, method.signature)
        )
        pairs = zip(self.traced.outputs, method.signature.outputs, strict=False)
        alike = next(forms) == next(forms) and self.traced.results == method.signature.results
        if not alike or not all(all(map(fits, p.shape, q.shape)) for p, q in pairs):
            where = " and ".join(f"{name} is {size}" for name, size in fixed.items())
            inner = [each for each in self.given if each.name in fixed]
            bounds = " and ".join(f"min={n.low}, max={n.high} for `{n.name}`" for n in inner)
            raise RushlightError(
                f"The results of `{self.traced.name}` have another form when {where}, and a method "
                f"has one signature.\nWrite {bounds}. If an axis is lost, keep it, as squeeze(dim) "
                "of another axis does and squeeze() does not."
            )
        return lengths_found


def _size_port(name: str, low: int, high: int) -> Port:
    return Port(name, INDEX.name, (), bounds=(low, high))

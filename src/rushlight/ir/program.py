"""Values, operations, regions and whole programs, in SSA form with static shapes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rushlight.errors import Origin
from rushlight.ir.interface import Signature
from rushlight.ir.kinds import Constant, EncodedConstant, Kind
from rushlight.ir.state_format import StateFormat
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import Array, DType, Shape, TensorType


@dataclass(frozen=True, eq=False)
class Value:
    """A result of `operation`, or a parameter of a region if that is None."""

    type: TensorType
    operation: "Operation | None" = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def kind(self) -> Kind | None:
        return self.operation.kind if self.operation else None

    @property
    def operands(self) -> tuple["Value", ...]:
        return self.operation.operands if self.operation else ()

    @property
    def is_constant(self) -> bool:
        return isinstance(self.kind, Constant | EncodedConstant)

    @property
    def data(self) -> Array | None:
        """The contents, if this is a constant. An encoded one is decoded."""
        return kind.data if isinstance(kind := self.kind, Constant | EncodedConstant) else None

    @property
    def encoded(self) -> EncodedConstant | None:
        return kind if isinstance(kind := self.kind, EncodedConstant) else None

    @property
    def is_learned(self) -> bool:
        return isinstance(kind := self.kind, Constant) and kind.learned


@dataclass(frozen=True, eq=False)
class Operation:
    kind: Kind
    operands: tuple[Value, ...]
    types: tuple[TensorType, ...]
    regions: tuple["Region", ...] = ()
    origin: Origin = field(default_factory=Origin)

    @cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(Value(type_, self) for type_ in self.types)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @cached_property
    def uses(self) -> tuple[Value, ...]:
        """The operands, then the outer values that the regions read."""
        return (*self.operands, *(value for region in self.regions for value in region.captures))

    @cached_property
    def has_effects(self) -> bool:
        return self._contains(Trait.EFFECTS)

    @cached_property
    def must_run(self) -> bool:
        """Whether it has to run even if nothing reads its results."""
        return self._contains(Trait.EFFECTS | Trait.CAN_FAIL)

    def _contains(self, traits: Trait) -> bool:
        inner = (operation for region in self.regions for operation in region.walk())
        return any(has_trait(operation.kind, traits) for operation in (self, *inner))


@dataclass(frozen=True, eq=False)
class Region:
    """The body of a method, branch or loop. It may read any value that is visible around it."""

    parameters: tuple[Value, ...]
    operations: tuple[Operation, ...]
    results: tuple[Value, ...]

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The outer values that this region reads, other than constants, in order of use."""
        own = {*self.parameters, *(v for operation in self.operations for v in operation.results)}
        used = (*(v for operation in self.operations for v in operation.uses), *self.results)
        return tuple(dict.fromkeys(v for v in used if v not in own and not v.is_constant))

    def walk(self) -> Iterator[Operation]:
        """Every operation, each followed by those inside its regions."""
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()

    def effect_order(self) -> dict[Operation, list[Operation]]:
        """What must run before each operation with effects, besides the producers of its
        operands.

        That is the previous operation with effects, and those since then that can fail.
        """
        order: dict[Operation, list[Operation]] = {}
        earlier: list[Operation] = []
        for operation in self.operations:
            if operation.has_effects:
                order[operation], earlier = earlier, []
            if operation.must_run:
                earlier.append(operation)
        return order

    def users(self) -> dict[Value, list[Operation | None]]:
        """The operations that read each value, at any depth, once per use.

        None stands for a use as a region's result.
        """
        users: dict[Value, list[Operation | None]] = defaultdict(list)
        regions = [self]
        for operation in self.walk():
            regions += operation.regions
            for operand in operation.operands:
                users[operand].append(operation)
        for region in regions:
            for result in region.results:
                users[result].append(None)
        return users


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that outlives a call. `initial` is in the stored form."""

    format: StateFormat
    initial: Array

    @property
    def type(self) -> TensorType:
        return TensorType(self.initial.dtype, self.initial.shape)


@dataclass(frozen=True)
class Variant:
    """Marks code that runs in place of a method when these of its sizes have these values."""

    method: str
    fixed: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return "_".join([self.method, "with", *(f"{name}_{size}" for name, size in self.fixed)])


@dataclass(frozen=True, eq=False)
class Method:
    """One entry point. State is the carried value of an implicit loop around it.

    The body's parameters are the signature's inputs, then every state of the program. Its results
    are the signature's outputs, then the next value of every parameter: itself, if unchanged.
    """

    signature: Signature
    body: Region
    variant: Variant | None = None
    rounds_twice: bool = False
    """Its int8 convolutions are rescaled as TensorFlow Lite does it, by `rescale_twice`."""

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.body.parameters[: len(self.signature.inputs)]

    @property
    def states(self) -> tuple[Value, ...]:
        return self.body.parameters[len(self.signature.inputs) :]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.body.results[: len(self.signature.outputs)]

    @property
    def next_values(self) -> dict[Value, Value]:
        """What each input and state holds after the call."""
        following = self.body.results[len(self.signature.outputs) :]
        return dict(zip(self.body.parameters, following, strict=True))


@dataclass(frozen=True, eq=False)
class Program:
    states: tuple[State, ...]
    methods: tuple[Method, ...]

    def walk(self) -> Iterator[Operation]:
        """Every operation of every method, at any depth."""
        return (operation for method in self.methods for operation in method.body.walk())


def types_of(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)

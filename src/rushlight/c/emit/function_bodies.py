"""Writes the body of each public function: its steps in order, each with its origin."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rushlight.bundle.manifest import Site, Status
from rushlight.bundle.report import KernelUse
from rushlight.c.emit.accounting import kernel_use, with_tensors
from rushlight.c.emit.c_operators import literal_text
from rushlight.c.emit.header import prototype, public_type
from rushlight.c.emit.kernel_set import KernelSet
from rushlight.c.emit.public_functions import PublicFunction
from rushlight.c.emit.weight_storage import WeightStorage
from rushlight.c.emit.writer import Writer
from rushlight.c.index.expression import Weight, literal, weight
from rushlight.c.memory.planning import SCRATCH, STATE, Plan
from rushlight.c.schedule.steps import (
    Assertion,
    BranchStep,
    Condition,
    ExternalCall,
    Kernel,
    LoopStep,
    Moves,
    Step,
    leaves,
)
from rushlight.errors import Origin, refusal
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT64, INT64, Scalar


class Emitter:
    """Gathers what the functions of one program need, as it writes them."""

    def __init__(self, kernels: KernelSet, storage: WeightStorage, threads: int) -> None:
        self.threads = threads
        self.prefix, self.kernels, self.storage = storage.prefix, kernels, storage
        self.sites: list[Site] = []
        self.uses: list[KernelUse] = []
        self.numbers: dict[Kernel, int] = {}
        """The place of each method's kernels among the uses."""
        self._externals: dict[str, list[str]] = {}
        """The types of the parameters of each function of the user's."""

    @property
    def prototypes(self) -> list[str]:
        return [
            f"int {name}({', '.join(each) or 'void'});" for name, each in self._externals.items()
        ]

    def declare(self, symbol: str, types: list[str], origin: Origin) -> None:
        """Calls that differ in an optional tensor or an element type share one prototype."""
        if (known := self._externals.setdefault(symbol, types)) == types:
            return
        old, new = (["const void *" if t.endswith("*") else t for t in ts] for ts in (known, types))
        if old != new:
            raise refusal(
                origin,
                f"this call gives the C function {symbol} other types than an earlier one does.",
                "Pass each number as the same type in every call, and never as None.",
            )
        self._externals[symbol] = new

    def definition(self, function: PublicFunction, plan: Plan) -> str:
        body = _Body(self, function, plan)
        body.steps(plan.steps)
        names = [argument.place.area for argument in function.arguments]
        fixed = {"method": ["context", "state", "scratch"], "reset": ["context", "state"]}
        parameters = [*fixed.get(function.role, ["state"]), *names]
        w = Writer(depth=1)
        w.line(" ".join(f"(void){name};" for name in parameters))
        for sizes, variant in function.variants:
            test = " && ".join(
                f"{a.place.area} == {sizes[a.port.name]}"
                for a in function.arguments
                if a.port.name in sizes and a.is_size
            )
            w.line(f"if ({test}) return {self.prefix}_{variant}({', '.join(parameters)});")
        if body.delegates:
            missing = f"{self.prefix.upper()}_{Status.ERROR_DELEGATE_MISSING.name}"
            w.line(f"if (!context || !context->delegate) return {missing};")
        w.lines(*self.storage.prologue(body.most_weights) if body.most_weights else [])
        ending = f"    return {self.prefix.upper()}_OK;\n" if function.role in fixed else ""
        head = "static " * function.is_variant + prototype(self.prefix, function, names)
        return f"{head} {{\n{w.text}{body.w.text}{ending}}}\n"


class _Body:
    def __init__(self, emitter: Emitter, function: PublicFunction, plan: Plan) -> None:
        self.emitter, self.function, self.places = emitter, function, plan.places
        self.w = Writer(depth=1)
        self.most_weights = 0
        self.delegates = False
        self.persistent = {STATE, *(a.place.area for a in function.arguments if a.port.mutated)}
        self.regions: list[tuple[int, str]] = []
        self.has_written = False
        """Whether state or a mutated input may have changed by this point."""

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Kernel():
                    self.kernel(step)
                case Moves():
                    self.moves(step)
                case BranchStep():
                    self.branch(step)
                case LoopStep():
                    self.loop(step)

    def pointer(self, value: Value) -> str:
        place = self.places[value]
        if place.area in (STATE, SCRATCH):
            return f"{place.area.upper()}({place.offset})"
        argument = next(a for a in self.function.arguments if a.place == place)
        if argument.is_size:
            return f"&{place.area}"
        own_type = argument.port.type.dtype == value.dtype and value.dtype.kind != "b"
        cast = "(void *)" if argument.written else "(const void *)"
        return place.area if own_type else cast + place.area

    def writes_persistent(self, steps: Sequence[Step]) -> bool:
        for leaf in leaves(steps):
            copied = [to for to, _ in leaf.copies] if isinstance(leaf, Moves) else []
            written = leaf.writes if isinstance(leaf, Kernel) else copied
            if any(self.places[value].area in self.persistent for value in written):
                return True
        return False

    def fail_if(self, condition: str, status: Status, site: Site) -> None:
        emitter = self.emitter
        if self.function.role != "method":
            self.w.line(f"if ({condition}) return {emitter.prefix.upper()}_{status.name};")
            return
        status = Status.ERROR_NEEDS_RESET if self.has_written else status
        name = f"{emitter.prefix.upper()}_{status.name}"
        self.w.line(f"if ({condition}) return FAILED({len(emitter.sites)}, {name});")
        emitter.sites.append(site)

    def begin_step(self, use: KernelUse) -> None:
        if use.origin.label:
            self.w.comment(use.origin.label)
        if self.function.role == "method":
            self.w.line(f"RL_STEP({len(self.emitter.uses)});")
            self.emitter.uses.append(replace(use, regions=tuple(self.regions)))

    def kernel(self, kernel: Kernel) -> None:
        work, origin = kernel.work, kernel.origin
        self.emitter.numbers[kernel] = len(self.emitter.uses)
        if isinstance(work, ExternalCall):
            use = KernelUse(self.function.torch_name, work.symbol, origin, 0, 0)
            self.begin_step(with_tensors(use, kernel))
            self.external(work, kernel)
            return
        threads = self.emitter.threads if self.function.role == "method" else 1
        invocation = self.emitter.kernels.invoke(work, self.places.__getitem__, threads)
        self.begin_step(kernel_use(self.function.torch_name, invocation, kernel))
        pointers = ", ".join(self.pointers(invocation.arguments, origin))
        call = f"{invocation.function}({pointers})"
        if isinstance(work, Assertion):
            self.fail_if(call, Status.of(work.guard.fault), Site(origin, work.guard.message))
        elif invocation.tasks > 1:
            self.w.line(f"IN_PARALLEL({invocation.tasks}, {invocation.function}_task, {pointers});")
        else:
            self.w.line(f"{call};")
        self.has_written |= self.writes_persistent([kernel])

    def pointers(self, sources: Sequence[Value | Weight], origin: Origin) -> list[str]:
        weights = [source for source in sources if isinstance(source, Weight)]
        self.most_weights = max(self.most_weights, len(weights))
        fetches, reached = self.emitter.storage.pointers_to(weights)
        if fetches:
            site = Site(origin, "the reader of the weights failed")
            self.fail_if(" || ".join(fetches), Status.ERROR_WEIGHTS_READ, site)
        return [reached.pop(0) if isinstance(s, Weight) else self.pointer(s) for s in sources]

    def external(self, work: ExternalCall, kernel: Kernel) -> None:
        tensors = [value for value in work.arguments if isinstance(value, Value) and value.size]
        sources = [value if value.data is None else weight(value.data) for value in tensors]
        pointers = dict(zip(tensors, self.pointers(sources, kernel.origin), strict=True))
        if work.partition is None:
            call, failure = (
                self.user_call(work, pointers, kernel.origin),
                f"the C function {work.symbol}",
            )
        else:
            call, failure = self.hook_call(work, pointers), f"TOSA partition {work.partition}"
        self.has_written |= self.writes_persistent([kernel])
        self.fail_if(
            call, Status.ERROR_KERNEL, Site(kernel.origin, f"{failure} reported a failure")
        )

    def hook_call(self, work: ExternalCall, pointers: dict[Value, str]) -> str:
        self.delegates = True
        tensors = [value for value in work.arguments if isinstance(value, Value)]
        inputs, outputs = (
            ", ".join(pointers[v] for v in tensors if (v in work.written) == written) or "NULL"
            for written in (False, True)
        )
        lists = f"(const void *const[]){{{inputs}}}, (void *const[]){{{outputs}}}"
        return f"context->delegate(context->user, {work.partition}, {lists})"

    def user_call(self, work: ExternalCall, pointers: dict[Value, str], origin: Origin) -> str:
        types, texts = [], []
        for argument in work.arguments:
            if isinstance(argument, Value):
                c_type = public_type(argument.dtype.name)
                types.append(f"{'' if argument in work.written else 'const '}{c_type} *")
                texts.append(pointers.get(argument, "NULL"))
            elif isinstance(argument, tuple):
                types.append("const int64_t *, int64_t")
                listed = f"(const int64_t[]){{{', '.join(map(str, argument))}}}"
                texts.append(f"{listed if argument else 'NULL'}, {len(argument)}")
            else:
                c_type, text = _scalar(argument)
                types.append(c_type)
                texts.append(text)
        self.emitter.declare(work.symbol, types, origin)
        return f"{work.symbol}({', '.join(texts)})"

    def moves(self, step: Moves) -> None:
        purposes = {self.places[move.destination]: move.purpose for move in step.moves}
        for destination, source in step.copies:
            origin = Origin(operator=purposes.get(self.places[destination], "a value set aside"))
            self.begin_step(KernelUse(self.function.torch_name, "copy_bytes", origin, 0, 0))
            arguments = f"{self.pointer(destination)}, {self.pointer(source)}, {source.type.nbytes}"
            self.w.line(f"copy_bytes({arguments});")
        self.has_written |= self.writes_persistent([step])

    def condition(self, test: Condition) -> str:
        return f"*(const b8 *){self.pointer(test.predicate)}"

    @contextmanager
    def region(self, title: str, opening: str) -> Iterator[None]:
        self.regions.append((len(self.emitter.uses), title))
        with self.w.block(opening):
            yield
        self.regions.pop()

    def branch(self, branch: BranchStep) -> None:
        before = self.has_written
        self.w.comment(branch.test.origin.label or "a branch")
        with self.region("then", f"if ({self.condition(branch.test)})"):
            self.steps(branch.then)
        after, self.has_written = self.has_written, before
        with self.region("else", "else"):
            self.steps(branch.otherwise)
        self.has_written |= after

    def loop(self, loop: LoopStep) -> None:
        self.has_written |= self.writes_persistent([loop])
        self.w.comment(loop.test.origin.label or "a loop")
        with self.region("loop", "for (;;)"):
            self.w.line(f"RL_TRIP({int(self.has_written)});")
            self.steps(loop.head)
            self.w.line(f"if (!{self.condition(loop.test)}) break;")
            self.steps(loop.body)


def _scalar(argument: Scalar | None) -> tuple[str, str]:
    if argument is None:
        return "const void *", "NULL"
    if isinstance(argument, bool):
        return "bool", str(argument).lower()
    if isinstance(argument, int):
        return "int64_t", literal_text(literal(argument, INT64))
    return "double", literal_text(literal(argument, FLOAT64))

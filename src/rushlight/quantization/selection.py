"""Chooses int8, int16 or float for each activation, by its measured effect on the outputs.

Each source of error is tried alone. Independent errors add up as squares, which predicts what a
choice gains, and a run over all the calls has the last word.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import hypot
from operator import attrgetter

from torch.fx import Node

from rushlight.errors import RushlightError, refusal
from rushlight.graph.origins import origin_of
from rushlight.ir.integer.roles import Role
from rushlight.quantization.annotation import Annotation, ScaleGroup, annotate
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.costs import FLOAT, bits_of, islands, operator_cost, saving
from rushlight.quantization.error_metrics import OutputErrors
from rushlight.quantization.plan import Plan
from rushlight.quantization.simulation import ErrorSource, Simulator, sources_of

LARGE_ERROR = 0.1
"""An output that is further off counts as ruined."""
_HARMLESS = 0.025
"""By default, an error up to this is left alone."""
_LEAST_LOSS = 1000
"""In instructions. Int8 that loses fewer is kept, since it still saves memory."""
_LEAST_COST = 1.0
_MOST_ROUNDS = 4
_MOST_UNDONE = 8
_LARGEST_ERROR = 1e6
"""Errors are capped at this, so that they can be squared and compared."""


def without_slow_layers(model: CalibratedModel, plan: Plan) -> Plan:
    """Leaves in float each run of products that integers would slow down.

    Embeddings and caches stay int8, for the memory that they save.
    """
    annotation = annotate(model, plan)
    for island in islands(model, annotation):
        if saving(model, annotation, island) < -_LEAST_LOSS:
            products = (node for node in island if model.roles[node] is Role.PRODUCT)
            plan = plan.keeping(products, "integers would be slower")
    return plan


class _Trials:
    """The error of each source alone, measured once."""

    def __init__(self, model: CalibratedModel, plan: Plan, figure: Callable[[OutputErrors], float]):
        self.model, self.figure = model, figure
        self._all = Simulator(model)
        self._count = len(sources_of(model, annotate(model, plan)))
        self._sample: Simulator | None = None
        self._known: dict[ErrorSource, float] = {}

    def measured(self, plan: Plan) -> OutputErrors:
        return self._all.errors(annotate(self.model, plan))

    def alone(self, annotation: Annotation) -> dict[ErrorSource, float]:
        return {each: self.of(annotation, each) for each in sources_of(self.model, annotation)}

    def of(self, annotation: Annotation, source: ErrorSource) -> float:
        if source not in self._known:
            self._sample = self._sample or Simulator(self.model, self._count)
            error = self.figure(self._sample.errors(annotation, [source]))
            self._known[source] = min(error, _LARGEST_ERROR)
        return self._known[source]


def _readers_of(annotation: Annotation, group: ScaleGroup) -> set[Node]:
    """The operators that compute with these tensors."""
    return {reader for node in group.nodes for reader in annotation.readers[node]} - group.nodes


def _can_widen(plan: Plan, group: ScaleGroup) -> bool:
    if group.ports and plan.int8_io:
        return False
    return (group.ports or group.quantization).bits == 8


def _refuse_endless_loop(errors: OutputErrors) -> None:
    if errors.endless:
        raise refusal(
            origin_of(errors.endless),
            "in integers this loop never ends, since rounding swallows its last steps.",
            "End it on a count of trips too, or leave that part of the model in float.",
        )


# ---- By default ----


def without_ruinous_rounding(model: CalibratedModel, plan: Plan) -> tuple[Plan, OutputErrors]:
    """Widens each source that harms some output far more than the model's usual roundings do."""
    trials = _Trials(model, plan, attrgetter("worst"))
    errors = trials.measured(plan)
    for _ in range(_MOST_ROUNDS):
        if errors.worst <= _HARMLESS:
            break
        annotation, wider = annotate(model, plan), plan
        alone = trials.alone(annotation)
        crowd = _worse_than_weights(alone) if errors.worst > LARGE_ERROR else {}
        for source, error in (dict(_outliers(alone)) | crowd).items():
            wider = _remedied(trials, wider, annotation, source, error)
        if wider == plan or (following := trials.measured(wider)).worst > errors.worst:
            break
        plan, errors = wider, following
    # What was faster as int8 may be slower as int16, or between layers that are now float.
    if not plan.has_ports and (faster := without_slow_layers(model, plan)) != plan:
        plan, errors = faster, trials.measured(faster)
    _refuse_endless_loop(errors)
    return plan, errors


def _outliers(errors: dict[ErrorSource, float]) -> list[tuple[ErrorSource, float]]:
    ranked = sorted(errors.items(), key=lambda pair: -pair[1])
    sizes = [error for _, error in ranked]
    cuts = (
        n + 1 for n, error in enumerate(sizes) if error > max(_HARMLESS, hypot(*sizes[n + 1 :]))
    )
    return ranked[: max((n for n in cuts if n < len(sizes) or n == 1), default=0)]


def _worse_than_weights(errors: dict[ErrorSource, float]) -> dict[ErrorSource, float]:
    """The sources whose error is well above that of all the weights together.

    This catches many bad roundings of which none stands out. The weights' error measures how much
    the model magnifies any rounding, which is no reason to widen.
    """
    weights = hypot(*(error for source, error in errors.items() if isinstance(source, Node)))
    return {each: error for each, error in errors.items() if error > max(_HARMLESS, 2 * weights)}


def _remedied(
    trials: _Trials, plan: Plan, annotation: Annotation, source: ErrorSource, error: float
) -> Plan:
    """Widens a source of error to int16 if that is enough, or else to float if allowed."""
    if isinstance(source, Node):
        reason = f"rounding its weights would cost {error:.1%}"
        return plan if plan.integer_only else plan.keeping([source], reason)
    if _can_widen(plan, source):
        wider = plan.widening(source.nodes)
        widened = annotate(trials.model, wider)
        group = widened.groups.get(next(iter(source.nodes)))
        if plan.integer_only or not group or (error := trials.of(widened, group)) <= _HARMLESS:
            return wider
    if plan.integer_only or source.ports:
        return plan
    reason = f"even as int16, its input would cost {error:.1%}"
    return plan.keeping(_readers_of(annotation, source) or source.nodes, reason)


# ---- With `max_error` ----


@dataclass(frozen=True)
class _Upgrade:
    gain: float
    """How much the squared error falls."""
    cost: float
    apply: Callable[[Plan], Plan]


def within_error(model: CalibratedModel, start: Plan, limit: float) -> Plan:
    """Takes the upgrades that gain the most for their cost, then undoes any needless ones."""
    trials = _Trials(model, start, attrgetter("overall"))
    plan, errors, taken = start, trials.measured(start), list[_Upgrade]()
    while not errors.overall <= limit:
        annotation, count = annotate(model, plan), len(taken)
        alone = trials.alone(annotation)
        # Aims as far below the present prediction as the limit lies below the measurement.
        aim = hypot(*alone.values()) * max(limit / errors.overall, 0.5)
        while len(taken) == count or hypot(*alone.values()) > aim:
            upgrades = _upgrades(model, plan, annotation, alone)
            if not (
                best := max(upgrades, key=lambda upgrade: upgrade.gain / upgrade.cost, default=None)
            ):
                break
            plan, taken = best.apply(plan), [*taken, best]
            alone = trials.alone(annotation := annotate(model, plan))
        if len(taken) == count:
            _refuse_endless_loop(errors)
            raise _out_of_reach(plan, limit, errors)
        errors = trials.measured(plan)
    for upgrade in sorted(taken[:-1], key=lambda upgrade: -upgrade.cost)[:_MOST_UNDONE]:
        cheaper = start
        for each in (fewer := [each for each in taken if each is not upgrade]):
            cheaper = each.apply(cheaper)
        if trials.measured(cheaper).overall <= limit:
            plan, taken = cheaper, fewer
    return plan


def _upgrades(
    model: CalibratedModel, plan: Plan, annotation: Annotation, errors: dict[ErrorSource, float]
) -> Iterator[_Upgrade]:
    groups = {g: _readers_of(annotation, g) for g in errors if isinstance(g, ScaleGroup)}

    def cost(nodes: set[Node], bits: int) -> float:
        now = (operator_cost(model, n, bits_of(model, annotation, n)) for n in nodes)
        return max(sum(operator_cost(model, n, bits) for n in nodes) - sum(now), _LEAST_COST)

    def to_float(nodes: set[Node]) -> _Upgrade:
        read = {annotation.groups.get(each) for n in nodes for each in model.operands[n]}
        gone: list[ErrorSource] = [g for g in read if g and groups[g] <= nodes and not g.ports]
        gain = sum(errors.get(each, 0) ** 2 for each in [*gone, *nodes])
        floor = cost(nodes, 16)  # so that float is never the cheap way out
        price = max(cost(nodes, FLOAT), 2 * floor)
        return _Upgrade(gain, price, lambda plan: plan.keeping(nodes, "max_error needs it"))

    def to_int16(group: ScaleGroup) -> _Upgrade:
        price = cost(groups[group], 16)
        return _Upgrade(errors[group] ** 2, price, lambda plan: plan.widening(group.nodes))

    yield from (to_int16(group) for group in groups if _can_widen(plan, group))
    if not plan.integer_only:
        yield from (to_float({anchor}) for anchor in annotation.anchors)
        yield from (to_float(readers) for readers in groups.values() if readers)


def _out_of_reach(plan: Plan, limit: float, errors: OutputErrors) -> RushlightError:
    option = "int8_io" if plan.int8_io else "integer_only"  # int16 ports are the lesser step
    return RushlightError(
        f"max_error={limit:g} is out of reach with {option}=True: the least overall error is "
        f"{errors.overall:.3g}. Allow that much, or leave {option} out."
    )

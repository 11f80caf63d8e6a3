"""A table from a format's operators to the PyTorch functions that compute them."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """`function` takes a node's inputs by position, with None for one that is left out, and its
    attributes by name. It may also name `opset`, and `outputs` for how many the node has. It gives
    one value or a sequence of them.
    """

    function: Callable[..., Any]
    sizes: Collection[int] = ()
    """The inputs that it takes as `Sizes`. Any other one becomes a tensor."""
    folds: bool = True
    """Whether it is computed at once if all of its inputs are constant."""
    on_sizes: Callable[..., Any] | None = None
    """Stands in if the inputs are `Sizes` and constants. It may give None, to leave them."""

    def names(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.function).parameters


@dataclass
class Rules:
    table: dict[str, Rule] = field(default_factory=dict)

    def __call__(self, *operators: str, **options: Any) -> Callable[[Function], Function]:
        """A decorator that makes a function the rule of these operators."""

        def register(function: Function) -> Function:
            self.table |= dict.fromkeys(operators, Rule(function, **options))
            return function

        return register

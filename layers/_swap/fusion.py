"""What a swapped module carries: at most one fusion of each kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from fusezoo.layers._redirect import Replacement, redirected

Method = Callable[..., Any]


class Fusion:
    """A change to a class. Subclasses are frozen dataclasses: equal fusions share a class."""

    kind: ClassVar[str]
    # Whether it takes the place of the forward. A module has one such fusion at most.
    is_body: ClassVar[bool] = False

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Any]:
        """What the class gets. `forward` is what it would run without this fusion.

        Scopes cover every member whose name ends in "forward".
        """
        return {}

    def stored(self) -> Any:
        """What a pickle keeps. A finding holds for one process's code, so it is made anew."""
        return self.kind


class Scope(Fusion):
    """Replaces torch functions inside the module, whether that runs a fusion or its own code."""

    def replacements(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Replacement, ...]:
        """Those that pay in this call."""
        raise NotImplementedError

    def for_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Replacement, ...]:
        """The same, for a scope that needs the arguments' names."""
        return self.replacements(module, args or tuple(kwargs.values()))


def within(scopes: list[Scope], method: Method) -> Method:
    """All the scopes of a module share one mode."""

    def scoped(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        replacements: tuple[Replacement, ...] = ()
        for scope in scopes:
            replacements += scope.for_call(module, args, kwargs)
        if not replacements:
            return method(module, *args, **kwargs)
        return redirected(replacements, method, module, *args, **kwargs)

    return scoped


@dataclass(frozen=True)
class TorchLayer(Fusion):
    """The module inherits the forward of a torch layer, and so takes that of its fused layer."""

    kind = "layer"
    is_body = True


@dataclass(frozen=True)
class Rule(Fusion):
    """A user's function, which returns NotImplemented to leave a call to the stock forward."""

    function: Method

    kind = "rule"
    is_body = True

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Method]:
        function = self.function

        def ruled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            output = function(module, *args, **kwargs)
            return forward(module, *args, **kwargs) if output is NotImplemented else output

        return {"forward": ruled}

    def stored(self) -> Any:
        return self.function


@dataclass(frozen=True)
class Match:
    """What a module is to gain."""

    fusions: tuple[Fusion, ...]
    description: str
    # Paths, from the module, of the modules whose work its kernels take over.
    absorbed: tuple[str, ...] = ()
    # What children of these names have to gain with it.
    children: Mapping[str, "Match"] = field(default_factory=dict)

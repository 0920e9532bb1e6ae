"""Rules that users register for their own classes."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import nn
from torch.utils.hooks import RemovableHandle

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match, Method, Rule

_RULES: OrderedDict[int, tuple[type[nn.Module], Method | None]] = OrderedDict()


def register_swap_rule(cls: type[nn.Module], forward: Method | None) -> RemovableHandle:
    """Tells `swap` what to do with modules of class `cls`, ahead of its built-in rules.

    The rule also covers subclasses that inherit `cls.forward`. The latest rule for a class wins.

    Args:
        cls: A subclass of `nn.Module`.
        forward: Called as `forward(module, *args, **kwargs)` in place of the module's own forward,
            to which it can leave a call by returning `NotImplemented`. Define it at the top level
            of a Python module if the model is to be pickled. `None` makes `swap` skip the class.

    Returns:
        A handle whose `remove()` withdraws the rule. It is also a context manager.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_swap_rule: cls must be a subclass of nn.Module, got {cls!r}")
    is_function = callable(forward) and isinstance(forward, Hashable)
    if isinstance(forward, type) or not (forward is None or is_function):
        raise TypeError(
            "register_swap_rule: forward must be a function of (module, *inputs) or None, "
            f"got {forward!r}"
        )
    handle = RemovableHandle(_RULES)
    _RULES[handle.id] = (cls, forward)
    return handle


def match_rule(stock: type[nn.Module]) -> Match | None:
    for cls, forward in reversed(_RULES.values()):
        if issubclass(stock, cls) and stock.forward is cls.forward:
            if forward is None:
                raise UnsuitableError("a registered rule leaves it alone")
            name = getattr(forward, "__name__", type(forward).__name__)
            note = "a registered rule, which only example_inputs checks"
            return Match((Rule(forward),), f"{name}; {note}")
    return None

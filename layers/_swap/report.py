"""What `swap` returns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import nn

from fusezoo.layers._swap.check import Check
from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.products import describe_products, is_products
from fusezoo.layers._swap.retype import Change, class_of, stock_of
from fusezoo.layers._swap.state import devices_of
from fusezoo.ops._core import native


class SwapReport:
    """What `swap` did. It prints as a table with one row for each kind of module.

    Attributes:
        swapped: Module name to what it runs now, with any way in which that differs from stock.
        skipped: Module name to why it was left alone.
        check: With `example_inputs`: `output_error`, `gradient_error`, the `output_bound` and
            `gradient_bound` that they were held to, `ran_kernel` (by module name),
            `stock_seconds` and `swapped_seconds`. Otherwise None.
    """

    def __init__(
        self,
        changes: list[Change],
        skipped: list[tuple[str, type[nn.Module], str]],
        check: Check | None,
        model: nn.Module | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        gains = defaultdict(list)
        for change in changes:
            if not is_products(change.match):
                gains[change.name].append(change.match.description)
        self.swapped = {name: ", ".join(descriptions) for name, descriptions in gains.items()}
        self.skipped = {name: reason for name, _, reason in skipped}
        self.check = check
        self._model = model
        self._notes = notes
        self._changes = changes
        self._class_names = {name: cls.__name__ for name, cls, _ in skipped}
        self._class_names |= {change.name: stock_of(change.module).__name__ for change in changes}

    def undo(self) -> None:
        """Gives every swapped module the class back that it had. A second call does nothing.

        Raises:
            SwapError: A module has been taken over since, as by FSDP or by a later swap. Nothing
                is undone.
        """
        for module, change in {change.module: change for change in self._changes}.items():
            if class_of(module) is not change.after or "forward" in vars(module):
                raise SwapError(
                    f"undo: the class or the forward of module '{change.name}' (now "
                    f"{type(module).__name__}) was replaced after the swap; remove that first"
                )
        for change in reversed(self._changes):
            change.revert()
        self._changes = []

    def __repr__(self) -> str:
        lines = [f"fusezoo swapped {len(self.swapped)} modules and skipped {len(self.skipped)}"]
        rows = [*self._rows("swapped", self.swapped), *self._rows("skipped", self.skipped)]
        if rows:
            rows.insert(0, ["", "class", "count", "ran a kernel", "first", "now runs, or why not"])
            if self.check is None:
                rows = [row[:3] + row[4:] for row in rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self._changes and self._model is not None:
            lines += self._paths(self._model)
        if self.check is not None:
            lines += self.check.summary()
        lines += self._notes
        if self.swapped and not self._changes:
            lines.append("The swap has been undone.")
        return "\n".join(lines)

    def _paths(self, model: nn.Module) -> Iterator[str]:
        """What runs on the devices that the model is on now."""
        devices = {device.type for device in devices_of(model)} or {"cpu"}
        if native.forced_reference:
            yield "FUSEZOO_BACKEND=reference is set, so no kernel runs."
            return
        for device in sorted(devices - {"meta"}):
            if native.backend(device) == "reference":
                yield f"fusezoo has no kernels for {device}: there, modules run their own code."
            elif device == "cpu":
                yield from describe_products(model)

    def _rows(self, outcome: str, details: dict[str, str]) -> Iterator[list[str]]:
        groups = defaultdict(list)
        for name, detail in details.items():
            groups[self._class_names[name], detail].append(name)
        for (class_name, detail), names in groups.items():
            ran = ""
            if self.check is not None and outcome == "swapped":
                ran = str(sum(self.check.ran_kernel[name] for name in names))
            yield [outcome, class_name, str(len(names)), ran, names[0] or "(the model)", detail]

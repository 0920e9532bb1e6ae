"""What `swap` returns."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from fusezoo.layers._swap.check import Check
from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.retype import Change, class_of
from fusezoo.ops import _matmul


class SwapReport:
    """What `swap` did. It prints as a table with one row for each kind of module.

    Attributes:
        swapped: Module name to what it runs now, with any way in which that differs from stock.
        skipped: Module name to why it was left alone.
        check: With `example_inputs`: `output_error`, `gradient_error`, `ran_kernel` (by module
            name), `stock_seconds` and `swapped_seconds`. Otherwise None.
    """

    def __init__(
        self,
        changes: list[Change],
        skipped: list[tuple[str, type[nn.Module], str]],
        check: Check | None,
    ) -> None:
        self.swapped = {change.name: change.match.description for change in changes}
        self.skipped = {name: reason for name, _, reason in skipped}
        self.check = check
        self._changes = changes
        self._class_names = {name: cls.__name__ for name, cls, _ in skipped}
        self._class_names |= {change.name: change.stock.__name__ for change in changes}

    def undo(self) -> None:
        """Gives every swapped module its stock class back. A second call does nothing.

        Raises:
            SwapError: A module has been taken over since, as by FSDP. Nothing is undone.
        """
        for change in self._changes:
            module = change.module
            if class_of(module) is not change.fused or "forward" in vars(module):
                raise SwapError(
                    f"undo: the class or the forward of module '{change.name}' (now "
                    f"{type(module).__name__}) was replaced after the swap; remove that first"
                )
        for change in self._changes:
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
        if _matmul.IS_FASTER and any(change.match.absorbed for change in self._changes):
            lines.append("On this CPU, blocks run their large float32 products on oneDNN, not MKL.")
        if self.check is not None:
            lines += _summary(self.check)
        if self.swapped and not self._changes:
            lines.append("The swap has been undone.")
        return "\n".join(lines)

    def _rows(self, outcome: str, details: dict[str, str]) -> Iterator[list[str]]:
        groups = defaultdict(list)
        for name, detail in details.items():
            groups[self._class_names[name], detail].append(name)
        for (class_name, detail), names in groups.items():
            ran = ""
            if self.check is not None and outcome == "swapped":
                ran = str(sum(self.check.ran_kernel[name] for name in names))
            yield [outcome, class_name, str(len(names)), ran, names[0] or "(the model)", detail]


def _summary(check: Check) -> list[str]:
    gradients = "nothing requires a gradient"
    if check.gradient_error is not None:
        gradients = f"gradients to {check.gradient_error:.1e}"
    stock, swapped = check.stock_seconds * 1e3, check.swapped_seconds * 1e3
    return [
        f"With dropout off, outputs match to {check.output_error:.1e} and {gradients}.",
        f"Step time: stock {stock:.2f} ms, swapped {swapped:.2f} ms ({stock / swapped:.2f}x).",
    ]

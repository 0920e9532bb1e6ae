"""One HTML page that needs no other file, and runs no script."""

import base64
import html

from fusezoo.compare.judge.ranking import Ranking
from fusezoo.compare.judge.study import Study
from fusezoo.compare.readers.runs import Run
from fusezoo.compare.report import summary

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h3 { font-size: 1rem; margin-bottom: 0; }
h1 { font-size: 1.6rem; line-height: 1.25; }
img { max-width: 100%; margin-top: 1rem; }
table { display: block; overflow-x: auto; border-collapse: collapse;
        font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: left; white-space: nowrap;
         border-bottom: 1px solid #ddd; }
.agree { color: #1a7f37; } .disagree { color: #c62828; } .undecidable { color: #9a6700; }
</style>"""


def as_html(outcome: Study | Ranking, png: bytes) -> str:
    parts = [
        _HEAD,
        _element("title", summary.headline(outcome)),
        _element("h1", summary.headline(outcome), getattr(outcome, "verdict", "")),
        *(_element("p", remark) for remark in summary.remarks(outcome)),
    ]
    if isinstance(outcome, Ranking):
        parts.append(_table("Ranking", summary.ranking_table(outcome)))
        shown = "Loss by step, and each run's final loss"
    else:
        for comparison in outcome.comparisons:
            parts.append(_element("h3", summary.title_of(comparison), comparison.verdict))
            parts += ["<ul>", *(_element("li", line) for line in comparison.findings), "</ul>"]
        shown = "Loss by step and by wall time, the differences, throughput and memory"
    parts += [
        f'<img alt="{shown}" src="data:image/png;base64,{base64.b64encode(png).decode()}">',
        _table("Runs", summary.runs_table(outcome.runs)),
        _table("Settings that differ", summary.config_table(outcome.runs)),
        _table("Kernel calls", _kernels_table(outcome.runs)),
    ]
    return "\n".join([*parts, "</html>\n"])


def _kernels_table(runs: list[Run]) -> summary.Table:
    kernels = sorted({kernel for run in runs for kernel in run.kernel_calls})
    rows = [[k, *(f"{run.kernel_calls.get(k, 0):,}" for run in runs)] for k in kernels]
    return [["kernel", *(run.name for run in runs)], *rows]


def _element(tag: str, text: str, style: str = "") -> str:
    """All text reaches the page through here, and so is escaped."""
    opening = f'{tag} class="{style}"' if style else tag
    return f"<{opening}>{html.escape(summary.printable(text))}</{tag}>"


def _table(title: str, table: summary.Table) -> str:
    if len(table) == 1:
        return ""
    rows = [
        "<tr>" + "".join(_element("td" if number else "th", cell) for cell in row) + "</tr>"
        for number, row in enumerate(table)
    ]
    return "\n".join([_element("h2", title), "<table>", *rows, "</table>"])

"""The terminal table, the picture and the page."""

import base64
import math
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

from fusezoo.compare.cli import main
from tests.compare.folders import GRADIENTS, losses, write_run, write_table

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text.append(text)


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Runs the program in full, and returns the figure that it saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k))
    )
    monkeypatch.chdir(tmp_path)

    def run(*runs):
        assert main(list(map(str, runs))) != 2
        return figures[-1]

    return run


def texts(figure):
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def test_all_four_reports(tmp_path, draw, capsys):
    curve = [loss + (-1) ** step * 1e-5 * step**2 for step, loss in enumerate(losses())]
    wrong = {1: GRADIENTS | {"norm.weight": [0.0] * 9}}
    fused = write_run(tmp_path / "b", curve, gradients=wrong, config={"optim": {"lr": 0.5}})
    figure = draw(write_run(tmp_path / "a", config={"optim": {"lr": 0.3}}), fused)

    panels = {axes.get_label(): axes for axes in figure.axes}
    assert list(panels["steps"].lines[1].get_ydata()) == curve
    assert list(panels["time"].lines[1].get_xdata()) == [step / 10 for step in range(1, 21)]
    differences = [b - a for a, b in zip(losses(), curve, strict=True)]
    assert list(panels["differences"].lines[0].get_ydata()) == differences
    for bars in ("throughput", "memory"):
        assert [label.get_text() for label in panels[bars].get_yticklabels()] == ["a", "b"]

    out = tmp_path / "comparison"
    assert imread(out / "compare.png").std() > 0
    page = Page(out / "compare.html")
    png = base64.b64encode((out / "compare.png").read_bytes()).decode()
    assert page.links == [f"data:image/png;base64,{png}"]
    assert {"optim.lr", "0.5", "norm_forward"} <= set(page.text)
    terminal = capsys.readouterr().out
    assert "optim.lr" in terminal
    for report in (terminal, "".join(page.text), texts(figure)):
        for fact in ("disagree", "diverges at step 5", "gradient of norm.weight", "1,234", "300"):
            assert fact in report


@pytest.mark.parametrize("options", [[], ["--rank"]])
def test_names_and_values_stay_text(tmp_path, draw, capsys, options):
    names = ["<img src=x onerror=alert(1)>", "_$\\frac{$ & 実験"]
    value = "</td><script>alert(1)</script>"
    runs = [write_run(tmp_path / name, config={"note": value + name}) for name in names]
    runs.append(write_run(tmp_path / "c\x1b[2J", summary={"throughput_unit": "$\\oops$"}))
    figure = draw(*runs, *options)
    page = Page(tmp_path / "comparison/compare.html")
    assert "script" not in page.tags
    assert len(page.links) == 1
    for name in names:
        assert {name, value + name} <= set(page.text)
        assert name in texts(figure)
    assert "\x1b" not in capsys.readouterr().out


def test_draws_the_band_over_seeds(tmp_path, draw):
    for seed in range(3):
        write_run(tmp_path / "sweep" / str(seed), seed=seed)
    figure = draw(tmp_path / "sweep", write_run(tmp_path / "run", seed=9))
    (panel,) = (axes for axes in figure.axes if axes.get_label() == "bands")
    assert [len(line.get_xdata()) for line in panel.lines] == [3, 1]


@pytest.mark.parametrize("curve", [[2.0], [math.nan, math.nan], [2.0, 1e308, -math.inf], [0, 0]])
def test_draws_degenerate_curves(tmp_path, draw, curve):
    (tmp_path / "a.csv").write_text(
        "step,loss\n" + "".join(f"{i},{x}\n" for i, x in enumerate(curve))
    )
    for options in ([], ["--rank"]):
        assert "loss by step" in texts(draw(tmp_path / "a.csv", tmp_path / "a.csv", *options))


def test_a_long_curve_is_thinned_and_keeps_its_spikes(tmp_path, draw):
    curve = losses(steps=20_000)
    curve[12_345] = 50.0
    path = write_table(tmp_path / "a.csv", loss=curve)
    x, y = draw(path, path).axes[0].lines[0].get_data()
    assert len(x) < 5000
    assert (x[y.argmax()], y.max(), y.min(), x[-1]) == (12_346, 50, min(curve), 20_000)


def test_a_ranking_has_a_named_bar_for_each_run(tmp_path, draw):
    for lr, final in [(0.1, 3.0), (0.2, 2.0), (0.3, math.nan), (0.4, 1e6)]:
        write_run(tmp_path / "sweep" / str(lr), val_loss=final, config={"lr": lr})
    (bars,) = (a for a in draw(tmp_path / "sweep", "--rank").axes if a.get_label() == "ranking")
    assert [label.get_text() for label in bars.get_yticklabels()] == [
        "lr=0.2",
        "lr=0.1",
        "lr=0.4",
        "lr=0.3",
    ]
    assert [bar.get_width() for bar in bars.patches] == [2, 3, 9, 0]
    assert (
        "Best: lr=0.2 (0.2), with val_loss 2.0000"
        in Page(tmp_path / "comparison/compare.html").text
    )

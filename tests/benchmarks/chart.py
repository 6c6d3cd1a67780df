"""The comparison's rates as an SVG bar chart.

An image cannot see the theme of the page around it, so the chart brings its own background, in
the light or dark colours that the reader's system prefers.
"""

import math
from html import escape

from tests.benchmarks.tables import RATED, figure, pairs, rate

WIDTH = 820
TOP = 86
ROW = 26
LEFT = 150
RIGHT = 560
STYLE = """
svg { font: 13px system-ui, sans-serif }
.page { fill: #fff } text { fill: #1f2328 } .quiet { fill: #59636e } .title { font-size: 16px }
.bold { font-weight: 600 } .bar { fill: #2a78d6 }
.grid { stroke: #d8dee4 } .even { stroke: #59636e }
@media (prefers-color-scheme: dark) {
  .page { fill: #0d1117 } text { fill: #e6edf3 } .quiet { fill: #9198a1 } .bar { fill: #4493f8 }
  .grid { stroke: #30363d } .even { stroke: #9198a1 }
}
"""


def _text(x, y, words, kind="", anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def _upright(x, top, bottom, kind):
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" class="{kind}"/>'


def _box(x, y, width, height, kind):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" class="{kind}"/>'


def chart(report):
    """Ratios on a logarithmic axis. Bars start from parity, so a loss points left."""
    rows = pairs(report, RATED)
    ratios = [ours["rate"] / theirs["rate"] for _, ours, theirs in rows]
    low = math.floor(math.log2(min([*ratios, 1])))
    high = math.ceil(math.log2(max([*ratios, 2])))

    def place(ratio):
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    bottom = TOP + ROW * len(rows)
    height = bottom + 36
    title = f"Leveret's rate as a multiple of RabbitMQ {report['about'].get('rabbitmq', '')}'s"
    parts = [
        _box(0, 0, WIDTH, height, "page"),
        _text(16, 28, title, "title bold"),
        _text(16, 48, report["about"]["machine"], "quiet"),
        _text(630, TOP - 8, "Ratio", "quiet", "end"),
        _text(716, TOP - 8, "Leveret/s", "quiet", "end"),
        _text(WIDTH - 10, TOP - 8, "RabbitMQ/s", "quiet", "end"),
    ]
    for power in range(low, high + 1):
        x = place(2**power)
        parts.append(_upright(x, TOP, bottom, "grid" if power else "even"))
        label = f"{2**power}×" if power >= 0 else f"1/{2**-power}"
        if high - low <= 8 or power % 2 == 0:
            parts.append(_text(x, TOP - 8, label, "quiet", "middle"))
    for index, ((measure, ours, theirs), ratio) in enumerate(zip(rows, ratios, strict=True)):
        y = TOP + ROW * index
        start, end = sorted([place(1), place(ratio)])
        parts += [
            _text(LEFT - 12, y + 17, measure, anchor="end"),
            _box(start, y + 6, end - start, ROW - 12, "bar"),
            _text(630, y + 17, f"{figure(ratio)}×", "bold", "end"),
            _text(716, y + 17, rate(ours), anchor="end"),
            _text(WIDTH - 10, y + 17, rate(theirs), "quiet", "end"),
        ]
    y = bottom + 22
    if any("†" in part for part in parts):
        parts.append(_text(WIDTH - 10, y, "† the load generator was the limit", "quiet", "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img">\n<title>{escape(title)}</title>\n'
        f"<style>{STYLE}</style>\n" + "\n".join(parts) + "\n</svg>\n"
    )

"""Draws docs/speed.svg from the table of ratios in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| [\d.]+x \| \**([\d.]+)x\** \|$", re.MULTILINE)
LABELS, UNIT, STEP, TOP = 250, 110, 26, 34  # pixels


def chart(ratios: list[tuple[str, float]]) -> str:
    width = LABELS + round(UNIT * max(ratio for _, ratio in ratios)) + 60
    bottom, baseline = TOP + STEP * len(ratios), LABELS + UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Speed on an H100 after narrowbit.optimize</text>',
    ]
    for index, (label, ratio) in enumerate(ratios):
        y, length = TOP + STEP * index, round(UNIT * ratio)
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length}" height="18" fill="#4c8dd6"/>',
            f'<text x="{LABELS + length + 6}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{baseline} {TOP - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{baseline}" y="{bottom + 16}" text-anchor="middle">'
        "bf16: compiled, or eager for prefill</text>",
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    section = page.partition("## Whole models on the H100")[2].partition("\n## ")[0]
    ratios = [(label.replace("`", ""), float(ratio)) for label, ratio in ROW.findall(section)]
    (DOCS / "speed.svg").write_text(chart(ratios), encoding="utf-8")

"""A bar chart of speed-ups, as SVG."""

from html import escape

WIDTH, LABELS, ROW, TOP = 640, 170, 26, 44


def bar_chart(title, speedups):
    height = TOP + ROW * len(speedups) + 26
    scale = (WIDTH - LABELS - 60) / max(speedups.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (name, speedup) in enumerate(sorted(speedups.items(), key=lambda item: -item[1])):
        top, length = TOP + ROW * row, round(speedup * scale)
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="{ROW - 7}" fill="#3b76af"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{speedup:.2f}x</text>',
        ]
    par = round(LABELS + scale)
    parts += [
        f'<path d="M{par} {TOP - 5}V{height - 24}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{par}" y="{height - 9}" text-anchor="middle">onnxruntime</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])

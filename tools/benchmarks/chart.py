"""Draws the README's chart, and prints the table of docs/performance.md.

python3 tools/benchmarks/chart.py docs/all-reduce.svg < docs/all-reduce.json

That file is what all_reduce_sglang.py prints.
"""

import itertools
import json
import statistics
import sys
from pathlib import Path

SIZES = {
    8 << 10: "8 KiB",
    64 << 10: "64 KiB",
    256 << 10: "256 KiB",
    1 << 20: "1 MiB",
    8 << 20: "8 MiB",
    64 << 20: "64 MiB",
}
PANELS = {False: "Back to back", True: "With a kernel between calls"}
COLOURS = {2: "#9ecae1", 4: "#4292c6", 8: "#08519c"}
WIDTH, PANEL, LEFT, UNIT, BAR, GROUP = 720, 190, 60, 110, 32, 108

Times = dict[tuple[bool, int, int], tuple[float, float]]
"""jitccl's and SGLang's microseconds, by whether a kernel is between, the ranks and the size."""


def read_times(text: str) -> Times:
    times = {
        (row["kernel_between"], row["world"], row["bytes"]): (row["jitccl_us"], row["sglang_us"])
        for row in json.loads(text)
    }
    for cell in itertools.product(PANELS, COLOURS, SIZES):
        if cell not in times:
            sys.exit(f"the benchmark lacks (kernel between, ranks, bytes) = {cell}")
    return times


def speed(times: Times, has_between: bool, world: int, size: int) -> float:
    ours, theirs = times[has_between, world, size]
    return theirs / ours


def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def draw_panel(times: Times, has_between: bool, base: int) -> list[str]:
    parts = [label(LEFT, base - PANEL + 42, PANELS[has_between], "start")]
    for group, (size, name) in enumerate(SIZES.items()):
        parts.append(label(LEFT + GROUP * group + 1.5 * BAR, base + 16, name))
        for index, (world, colour) in enumerate(COLOURS.items()):
            ratio = speed(times, has_between, world, size)
            x, top = LEFT + GROUP * group + BAR * index, base - round(UNIT * ratio)
            extent = f'width="{BAR - 2}" height="{base - top}"'
            parts.append(f'<rect x="{x}" y="{top}" {extent} fill="{colour}"/>')
            parts.append(label(x + BAR / 2 - 1, min(top, base - UNIT) - 4, f"{ratio:.2f}"))
    parts.append(f'<path d="M{LEFT - 6} {base - UNIT}H{WIDTH - 12}" stroke="#d95f02"/>')
    return [*parts, label(LEFT - 8, base - UNIT + 4, "SGLang", "end")]


def draw(times: Times) -> str:
    title = "All-reduce speed over SGLang's, on ordinary tensors, with the ranks sharing one GPU"
    height = 2 * PANEL + 50
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>', label(WIDTH / 2, 20, title)]
    for index, (world, colour) in enumerate(COLOURS.items()):
        key = WIDTH - 270 + 90 * index
        parts.append(f'<rect x="{key}" y="35" width="12" height="12" fill="{colour}"/>')
        parts.append(label(key + 17, 45, f"{world} ranks", "start"))
    for index, has_between in enumerate(PANELS):
        parts += draw_panel(times, has_between, 20 + PANEL * (index + 1))
    style = f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    times = read_times(sys.stdin.read())
    Path(sys.argv[1]).write_text(draw(times))
    for size, name in SIZES.items():
        cells = itertools.product(PANELS, COLOURS, [size])
        print(f"| {name} | {' | '.join('{:.3g}, {:.3g}'.format(*times[it]) for it in cells)} |")
    summary = []
    for has_between, name in PANELS.items():
        every = [speed(times, has_between, *it) for it in itertools.product(COLOURS, SIZES)]
        mean = statistics.geometric_mean(every)
        summary.append(f"{name}: geometric mean {mean:.3f}, least {min(every):.3f}.")
    print(*summary)


if __name__ == "__main__":
    main()

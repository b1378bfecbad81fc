"""Draws the README's chart, and prints the table of docs/performance.md.

jitccl bench --world 2,4,8 --json | python3 tools/benchmarks/chart.py docs/all-reduce.svg
"""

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
# The faster of vLLM's and TensorRT-LLM's kernels at those sizes, in microseconds, by ranks.
PEER = {
    2: (2.56, 2.78, 2.83, 4.12, 18.9, 167),
    4: (2.91, 3.28, 4.01, 7.41, 38.2, 255),
    8: (3.53, 4.15, 8.39, 9.88, 64.9, 450),
}
COLOURS = {2: "#9ecae1", 4: "#4292c6", 8: "#08519c"}
WIDTH, HEIGHT, LEFT, BASE, UNIT, BAR, GROUP = 720, 300, 50, 265, 90, 32, 110

Times = dict[int, list[float]]


def read_times(text: str) -> Times:
    rows = {(r["world"], r["bytes"]): r for r in json.loads(text) if r["op"] == "all_reduce"}
    if any(row["wrong"] for row in rows.values()):
        sys.exit("the benchmark had wrong results")
    try:
        return {world: [rows[world, size]["us"] for size in SIZES] for world in PEER}
    except KeyError as missing:
        sys.exit(f"the benchmark lacks (ranks, bytes) = {missing}")


def speed_ups(times: Times) -> Times:
    return {w: [peer / us for peer, us in zip(PEER[w], times[w], strict=True)] for w in PEER}


def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def draw(ratios: Times) -> str:
    title = "All-reduce speed over the faster of vLLM's and TensorRT-LLM's, ranks sharing one H100"
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', label(WIDTH / 2, 20, title)]
    for index, (world, colour) in enumerate(COLOURS.items()):
        key = LEFT + 90 * index
        parts.append(f'<rect x="{key}" y="35" width="12" height="12" fill="{colour}"/>')
        parts.append(label(key + 17, 45, f"{world} ranks", "start"))
        for group, ratio in enumerate(ratios[world]):
            x, top = LEFT + GROUP * group + BAR * index, BASE - round(UNIT * ratio)
            size = f'width="{BAR - 2}" height="{BASE - top}"'
            parts.append(f'<rect x="{x}" y="{top}" {size} fill="{colour}"/>')
            parts.append(label(x + BAR / 2 - 1, top - 4, f"{ratio:.2f}"))
    for group, name in enumerate(SIZES.values()):
        parts.append(label(LEFT + GROUP * group + 1.5 * BAR, BASE + 18, name))
    parts.append(f'<path d="M{LEFT - 8} {BASE - UNIT}H{WIDTH - 16}" stroke="#d95f02"/>')
    parts.append(label(LEFT - 12, BASE - UNIT + 4, "peer", "end"))
    style = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    times = read_times(sys.stdin.read())
    ratios = speed_ups(times)
    Path(sys.argv[1]).write_text(draw(ratios))
    for row, name in enumerate(SIZES.values()):
        cells = [f"{times[world][row]:.3g} | {PEER[world][row]}" for world in PEER]
        print(f"| {name} | {' | '.join(cells)} |")
    every = [ratio for world in PEER for ratio in ratios[world]]
    print(f"geometric mean {statistics.geometric_mean(every):.3f}, least {min(every):.3f}")


if __name__ == "__main__":
    main()

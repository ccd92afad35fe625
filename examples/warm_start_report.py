"""Print the figures of a run of warm_start_grpo.py, and draw its curves in FOLDER/training.svg.

python examples/warm_start_report.py FOLDER
"""

import json
import sys
from collections.abc import Sequence
from math import ceil, comb, sqrt
from pathlib import Path
from statistics import fmean
from typing import Any

MODELS = {"base": "Untrained", "warm": "After the warm start", "grpo": "After GRPO"}
WIDTH, HEIGHT, LEFT, TOP = 300, 150, 40, 30


def wilson(right: int, total: int, z: float = 1.96) -> tuple[float, float]:
    """A 95% interval for a share."""
    middle = (right + z * z / 2) / (total + z * z)
    half = z * sqrt(right * (total - right) / total + z * z / 4) / (total + z * z)
    return max(middle - half, 0), min(middle + half, 1)


def sign_test(gained: int, lost: int) -> float:
    """The chance of so uneven a split of the changed tasks, if either change were as likely."""
    changed = gained + lost
    return min(1, 2 * sum(comb(changed, k) for k in range(min(gained, lost) + 1)) / 2**changed)


def print_table(stages: dict[str, Any]) -> None:
    print("| Model | Correct | 95% interval | Mean reward | Gained, lost | Sign test |")
    print("|---|---|---|---|---|---|")
    before: set[str] | None = None
    for key, name in MODELS.items():
        episodes = stages[f"evaluate-{key}"]["result"]
        right = {episode["task_id"] for episode in episodes if episode["correct"]}
        low, high = wilson(len(right), len(episodes))
        change = " | "
        if before is not None:
            gained, lost = len(right - before), len(before - right)
            change = f"{gained}, {lost} | p = {sign_test(gained, lost):.2g}"
        print(
            f"| {name} | {len(right)} of {len(episodes)} ({len(right) / len(episodes):.1%}) "
            f"| {low:.1%} to {high:.1%} | {fmean(episode['score'] for episode in episodes):.3f} "
            f"| {change} |"
        )
        before = right


def panel(column: int, title: str, values: Sequence[float]) -> str:
    top = ceil(max(values)) or 1
    points = " ".join(
        f"{WIDTH * step / len(values):.1f},{HEIGHT * (1 - value / top):.1f}"
        for step, value in enumerate(values, start=1)
    )
    return f"""<g transform="translate({LEFT + column * (WIDTH + 2 * LEFT)} {TOP})">
<text y="-12" font-weight="bold">{title}</text>
<path d="M0 0H{WIDTH}M0 {HEIGHT / 2}H{WIDTH}M0 {HEIGHT}H{WIDTH}" stroke="#ddd"/>
<polyline points="{points}" fill="none" stroke="#1f6feb" stroke-width="2"/>
<g text-anchor="end"><text x="-6" y="4">{top}</text>
<text x="-6" y="{HEIGHT / 2 + 4}">{top / 2:g}</text><text x="-6" y="{HEIGHT + 4}">0</text>
<text x="{WIDTH}" y="{HEIGHT + 18}">step {len(values)}</text></g>
</g>"""


def curves(stages: dict[str, Any]) -> str:
    losses = [step["loss"] for step in stages["warm-start"]["result"]]
    rewards = [step["reward"] for step in stages["grpo"]["result"]]
    return f"""<svg xmlns="http://www.w3.org/2000/svg" width="{2 * WIDTH + 4 * LEFT}"
 height="{HEIGHT + 2 * TOP}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{panel(0, "Warm start: loss", losses)}
{panel(1, "GRPO: mean reward of the step's episodes", rewards)}
</svg>
"""


def main(folder: Path) -> None:
    if not (folder / "evaluate-grpo.json").is_file():
        sys.exit(f"{folder} holds no finished run of warm_start_grpo.py")
    stages = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    print_table(stages)
    minutes = {name: stage["cpu_seconds"] / 60 for name, stage in stages.items()}
    each = ", ".join(f"{name} {spent:.1f}" for name, spent in minutes.items())
    print(f"\nCPU minutes: {sum(minutes.values()):.1f} ({each})")
    (folder / "training.svg").write_text(curves(stages))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))

#!/usr/bin/env python
"""Measures everything on docs/benchmarks.md for one device, and rewrites its tables and chart.

    python page.py [--device cuda] [--only a,b] [--render]

Each run's rows are printed as they come and kept in benchmarks/rows. With --render nothing is
measured, and the rows that are there are used.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tables
from tables import Rows

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "benchmarks.md"


class Section(NamedTuple):
    commands: list[str]
    render: Callable[[Rows], str]


def chart(device: str) -> Callable[[Rows], str]:
    def render(rows: Rows) -> str:
        from chart import draw

        draw(rows, PAGE.with_name(f"timeline-{device}.svg"))
        return f"![Time per call against elapsed time](timeline-{device}.svg)"

    return render


GPU = "--device cuda"
SECTIONS = {
    "cpu": {
        "capture": Section(
            ["measure.py capture --models bert,gpt2,llama,t5,vit,resnet"], tables.capture
        ),
        "overhead": Section(
            ["measure.py overhead --models one_op,bert,gpt2,llama,vit,resnet"], tables.overhead
        ),
        "inductor": Section(["measure.py inductor --models one_op,gpt2,branchy"], tables.inductor),
        "timeline": Section(["timeline.py --seconds 45"], chart("cpu")),
        "steady": Section(["steady.py"], tables.steady),
        "fine-tuning": Section(["fine_tuning.py"], tables.fine_tuning),
        "endurance": Section(["endurance.py"], tables.endurance),
        "regions": Section(["regions.py inference"], tables.regions),
        "serving": Section(["serving.py", "serving.py --runs encoder --dynamic"], tables.serving),
        "memory": Section(["memory.py"], tables.memory),
        "scaling": Section(["scaling.py"], tables.scaling),
    },
    "cuda": {
        "inductor": Section(
            [
                f"measure.py inductor {GPU} --models {model} --jits {jit}"
                for model in ("bert", "gpt2", "llama", "branchy")
                for jit in ("torch --mode reduce-overhead", "magneto")
            ],
            tables.inductor,
        ),
        "timeline": Section([f"timeline.py {GPU} --seconds 20"], chart("cuda")),
        "training": Section([f"training.py {GPU}"], tables.training),
        "large": Section(["large.py"], tables.large),
        "steady": Section([f"steady.py {GPU} --models one_op,t5,vit,resnet"], tables.steady),
        "endurance": Section([f"endurance.py {GPU}"], tables.endurance),
        "generation": Section([f"generation.py {GPU}"], tables.generation),
    },
}


def measure(commands: list[str], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", buffering=1) as file:
        for command in commands:
            arguments = [sys.executable, *command.split()]
            with subprocess.Popen(arguments, cwd=HERE, stdout=subprocess.PIPE, text=True) as child:
                for line in child.stdout or ():
                    print(line[:300].rstrip(), flush=True)
                    file.write(line)
            if child.returncode:
                sys.exit(f"`python {command}` failed. The page keeps its figures for that section.")


def rewrite(name: str, section: Section, path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if failed := [row for row in rows if "error" in row]:
        sys.exit(f"The page keeps its figures for {name}, as a run failed: {failed[0]}")
    place = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text = section.render(rows)
    PAGE.write_text(place.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=SECTIONS, default="cpu")
    parser.add_argument("--only", help="names of sections")
    parser.add_argument("--render", action="store_true")
    args = parser.parse_args()
    sections = SECTIONS[args.device]
    names = args.only.split(",") if args.only else list(sections)
    if unknown := set(names) - set(sections):
        parser.error(f"no section is named {min(unknown)}. They are: {', '.join(sections)}")
    for name in names:
        path = HERE / "rows" / f"{args.device}-{name}.jsonl"
        if not args.render:
            measure(sections[name].commands, path)
        if path.exists():
            rewrite(path.stem, sections[name], path)


if __name__ == "__main__":
    main()

"""Runs the CPU benchmarks, and prints a Markdown table for each suite."""

import argparse
import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from benchmarks.harness import OURS, Case, measure, pin_xla_threads, torch_process

# Each is a module of this package with `cases()`, and perhaps `notes()` for what is not a time.
# One that times a whole program has `report(rounds)` instead.
SUITES = (
    "generation",
    "generation_experts",
    "serving",
    "training",
    "encoder",
    "linear",
    "experts",
    "attention",
    "flex",
    "linear_attention",
    "paging",
    "sampling",
    "losses",
    "reductions",
    "order",
    "sequences",
)


def table(rows: Sequence[tuple[Case, Mapping[str, float]]]) -> str:
    """Formats our time, and each contender's time as a multiple of ours."""
    others = list(dict.fromkeys(name for _, times in rows for name in times if name != OURS))
    has_flops = any(case.flops for case, _ in rows)
    lines = [["case", f"{OURS}, ms", *["GFLOP/s"] * has_flops, *others, "floor"]]
    lines.append(["---"] + ["--:"] * (len(lines[0]) - 1))
    for case, times in rows:
        ours = times[OURS]
        rate = f"{case.flops / ours / 1e9:.0f}" if case.flops else ""
        ratios = [f"{times[name] / ours:.2f}x" if name in times else "" for name in others]
        floor = ""
        if case.floor is not None:
            rivals = [name for name in case.against if name in times] or list(case.peers)[:1]
            met = min(times[name] for name in rivals) / ours >= case.floor
            floor = f"{case.floor:g}x" + ("" if met else ", missed")
        lines.append([case.name, f"{ours * 1e3:.2f}", *[rate] * has_flops, *ratios, floor])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    """Runs the suites named on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--match", default="", help="only the cases whose name holds this")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    parser.add_argument("--json", type=Path, help="also write the times to this file")
    parser.add_argument("--chart", type=Path, help="draw the attention suite into this file")
    args = parser.parse_args()

    pin_xla_threads()
    results = {}
    with torch_process() as torch:
        print(f"jax {jax.__version__}, PyTorch {torch.version if torch else 'not found'}")
        print("A ratio is the other's time over ours: above 1, jaxops is faster.")
        for name in args.suites:
            suite = importlib.import_module(f"benchmarks.{name}")
            if hasattr(suite, "report"):
                if args.match in name:
                    print(f"\n## {name}\n", *suite.report(args.rounds), sep="\n", flush=True)
                continue
            cases = [case for case in suite.cases() if args.match in case.name]
            rows = [(case, measure(case, torch, args.rounds)) for case in cases]
            results[name] = {case.name: times for case, times in rows}
            print(f"\n## {name}\n\n{table(rows)}\n", flush=True)
            if hasattr(suite, "notes") and not args.match:
                print("\n".join(suite.notes()), flush=True)
    if args.chart and "attention" in results and not args.match:
        importlib.import_module("benchmarks.chart").draw(results["attention"], args.chart)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

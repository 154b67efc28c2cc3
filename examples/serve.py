"""Serves many prompts at once by continuous batching, on a paged cache.

    python examples/serve.py
    python examples/serve.py prompts.txt --tokens 64 --cache int8
    python examples/serve.py prompts.txt --temperature 0 0.8 --top-p 0.9

The file is UTF-8, with one prompt a line. Where an option has several values, the prompts take
them in turn. `--model`, `--weights` and `--chat` are as in generate.py.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.lm import chat
from examples.lm.checkpoints import load
from examples.lm.scheduler import Request
from examples.lm.server import Server

_PER_REQUEST = ("tokens", "temperature", "top_k", "top_p", "min_p")
_GUIDE = (
    "This is a short guide for curious readers. Each entry explains one thing in plain words, "
    "says where it is found, and ends with a fact that most people do not know. "
)
_TOPICS = ("lighthouse", "glacier", "windmill", "beehive", "canal", "comet", "loom", "geyser")
_OPENINGS = (
    "Once upon a time,",
    "The capital of Peru is",
    "To bake a loaf of bread, first",
    "The night train left the station at ten, and by midnight only two passengers were awake. "
    "One was reading a letter for the fifth time, and the other was",
)
PROMPTS = [
    prompt
    for i, topic in enumerate(_TOPICS)
    for prompt in (
        f"{_GUIDE}The entry for a {topic}:",
        f"Three facts about a {topic}: 1.",
        *_OPENINGS[i : i + 1],
    )
]


def read_prompts(file: Path) -> list[str]:
    """Returns the lines that are not blank."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise ValueError(f"{file} has no prompts; write one on each line")
    return prompts


def _between(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    return number


def _or_file(number: Callable[[str], float]) -> Callable[[str], float | Path]:
    """An option with several values also receives a file that follows them."""

    def number_or_file(text: str) -> float | Path:
        try:
            float(text)
        except ValueError:
            return Path(text)
        return number(text)

    number_or_file.__name__ = "number"  # For argparse's errors.
    return number_or_file


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count, share = parser.add_argument, _between(int, 1), _between(float, 0, 1)
    add("file", nargs="?", type=Path, help="without one, the example's own prompts")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--weights", choices=["int8", "int4"], help="quantize them on loading")
    add("--chat", action="store_true", help="use the model's chat template")
    for option, number, default, meaning in [
        ("--tokens", count, 40, "the most new tokens a prompt gets"),
        ("--temperature", _between(float, 0), 0.0, "0 is greedy"),
        ("--top-k", _between(int, -1, 2**31 - 1), 0, None),
        ("--top-p", share, 1.0, None),
        ("--min-p", share, 0.0, None),
    ]:
        add(option, type=_or_file(number), nargs="+", default=[default], help=meaning)
    add("--seed", type=int, default=0, help="the first prompt's; the others count on from it")
    add("--batch", type=count, default=16, help="the most requests that run at once")
    add("--pages", type=count, default=512, help="the size of the pool")
    add("--page-size", type=count, default=16)
    add("--cache", default="float32", choices=["float32", "bfloat16", "int8", "float8_e4m3fn"])
    return parser


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    for name in _PER_REQUEST:
        values = getattr(args, name)
        if args.file is None and len(values) > 1 and isinstance(values[-1], Path):
            args.file = values.pop()
        if words := [value for value in values if isinstance(value, Path)]:
            parser.error(f"argument --{name.replace('_', '-')}: {words[0]} is not a number")
    return args


def _run(server: Server, requests: Sequence[Request], is_chat: bool) -> str:
    """Prints each text as it ends, with a line of progress below. Returns the summary."""
    scheduler, live = server.scheduler, sys.stderr.isatty()
    numbers = {request: i for i, request in enumerate(requests, 1)}
    for request, number in numbers.items():
        scheduler.submit(request)
        if request.error:
            print(f"[{number}] is refused: {request.error}", file=sys.stderr)
    unfinished = [request for request in requests if not request.done]
    start = time.perf_counter()
    waits: dict[Request, float] = {}
    for _ in server.serve([]):
        waits |= {r: time.perf_counter() - start for r in unfinished if r.output and r not in waits}
        ended = [request for request in unfinished if request.done]
        print("\r\x1b[K" * live, end="", file=sys.stderr, flush=True)
        for request in ended:
            unfinished.remove(request)
            if request.output[0] in server.model.end_tokens:
                print(chat.ended_at_once(numbers[request], is_chat), file=sys.stderr)
            shown = request.output if is_chat else [*request.prompt, *request.output]
            text = server.model.tokenizer.decode(shown)
            print(f"[{numbers[request]}] {text}\n", flush=True)
        if unfinished and (live or ended):
            progress = (
                f"{len(scheduler.running)} running, {len(scheduler.waiting)} waiting, "
                f"{scheduler.pages - len(scheduler.free)} pages in use"
            )
            print(progress, end="" if live else "\n", file=sys.stderr, flush=True)
    if not waits:
        raise ValueError("no prompt could be served")
    seconds, tokens = time.perf_counter() - start, sum(len(r.output) for r in requests)
    return (
        f"{len(waits)} of {len(requests)} requests served: {tokens} tokens in {seconds:.1f} s, "
        f"{tokens / seconds:.1f} tokens a second\n"
        f"time to first token: median {statistics.median(waits.values()):.2f} s, "
        f"longest {max(waits.values()):.2f} s\n"
        f"peak pages: {scheduler.peak_pages} of {scheduler.pages} "
        f"({scheduler.peak_pages * server.page_bytes / 2**20:.0f} MiB); "
        f"shared prefixes saved {scheduler.shared_pages}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = _parser()
    args = _parse(parser, argv)
    try:
        prompts = PROMPTS if args.file is None else read_prompts(args.file)
        print(f"Loading {args.model}, and compiling", file=sys.stderr)
        model = load(args.model, args.weights)
        requests = []
        for i, prompt in enumerate(prompts):
            own = {name: getattr(args, name)[i % len(getattr(args, name))] for name in _PER_REQUEST}
            tokens = chat.encode(model, prompt) if args.chat else model.encode(prompt)
            requests.append(Request(tokens, own.pop("tokens"), seed=args.seed + i, **own))
        server = Server(model, args.pages, args.page_size, args.batch, args.cache)
        server.warm_up(samples=any(args.temperature))
        print(_run(server, requests, args.chat), file=sys.stderr)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

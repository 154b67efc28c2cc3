"""Fine-tunes GPT-2 or a Llama-style model on text, and compares the first steps with stock JAX's.

    python examples/finetune.py
    python examples/finetune.py letters.txt --steps 200 --output tuned

The files are UTF-8, with a blank line between documents. The default is jaxops' own manual.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.lm import checkpoints, stock, training
from examples.lm.checkpoints import Model
from examples.lm.models import Network
from examples.lm.training import Batch


class Run:
    """One library's compiled step, its own copy of the weights, and its times so far."""

    def __init__(self, model: Model, network: Network, learning_rate: float, batch: Batch) -> None:
        optimizer, parameters = (
            training.make_optimizer(learning_rate),
            training.parameters_of(model),
        )
        self.state: Any = parameters, optimizer.init(parameters)
        self.program: Any = training.step.lower(network, optimizer, self.state, batch).compile()
        self.seconds: list[float] = []

    def step(self, batch: Batch) -> float:
        """Returns the loss before the update."""
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.program(self.state, batch))
        self.seconds.append(time.perf_counter() - start)
        return float(loss)

    def summary(self, steps: int | None = None) -> str:
        """Gives the median time of the first `steps`, and the memory as the compiler counts it."""
        memory = self.program.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
        seconds = statistics.median(self.seconds[:steps])
        return (
            f"{seconds:.2f} s a step, {peak / 2**20:.0f} MiB at the peak, of which "
            f"{memory.temp_size_in_bytes / 2**20:.0f} MiB are temporaries"
        )


def read_documents(files: Sequence[Path]) -> list[str]:
    """Returns the texts between blank lines."""
    documents = []
    for file in files:
        try:
            documents += re.split(r"\n\s*\n", file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    return [text.strip() for text in documents if text.strip()]


def _train(model: Model, documents: Sequence[str], args: argparse.Namespace) -> Model:
    if args.length > model.context:
        raise ValueError(f"--length is {args.length}, and the model takes at most {model.context}")
    end = sorted(model.end_tokens)[:1]
    packed = training.pack([model.encode(text) + end for text in documents], args.length)
    print(f"{len(documents)} documents in {len(packed.tokens)} rows of {args.length} tokens.")
    print("Compiling.", flush=True)
    example = next(training.batches(packed, args.batch))
    ours = Run(model, model.network, args.learning_rate, example)
    theirs = None
    if args.compare > 0:
        theirs = Run(model, model.network._replace(ops=stock), args.learning_rate, example)

    losses = []
    for i, batch in zip(range(args.steps), training.batches(packed, args.batch), strict=False):
        losses.append(ours.step(batch))
        line = f"step {i + 1}/{args.steps}: loss {losses[-1]:.4f} in {ours.seconds[-1]:.1f} s"
        if theirs and i < args.compare:
            line += f"; stock JAX {theirs.step(batch):.4f} in {theirs.seconds[-1]:.1f} s"
        print(line, flush=True)
    last = jax.jit(training.mean_loss, static_argnums=0)(model.network, ours.state[0], example)
    print(f"\nThe first batch's loss went from {losses[0]:.4f} to {last:.4f}.")
    print(f"jaxops:    {ours.summary(args.compare if theirs else None)}")
    if theirs:
        print(f"stock JAX: {theirs.summary()}")
    return training.with_parameters(model, ours.state[0])


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    manual = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    parser.add_argument("files", nargs="*", type=Path, default=manual)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=1, help="the rows in a step")
    parser.add_argument("--length", type=int, default=1024, help="the tokens in a row")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--compare", type=int, default=3, help="the steps that stock JAX takes too")
    parser.add_argument("--output", type=Path, help="a new folder for the tuned model")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length) < 1 or not args.learning_rate > 0:
        parser.error("--steps, --batch, --length and --learning-rate must be positive")
    try:
        documents = read_documents(args.files)
        if args.output:  # Before the training, so that a bad folder wastes none.
            args.output.mkdir(parents=True, exist_ok=True)
            if any(args.output.iterdir()):
                raise ValueError(f"{args.output} is not empty; name a new folder as --output")
        model = _train(checkpoints.load(args.model), documents, args)
        if args.output:
            checkpoints.save(model, args.output)
            print(f"Saved to {args.output}, which any example takes as --model.")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

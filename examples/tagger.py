"""Trains a bidirectional LSTM with a CRF to find people and places in generated sentences.

Many names can be either, so the tagger must read the words on both sides. The CRF forbids every
sequence of tags that breaks the BIO scheme. Run it with `python examples/tagger.py`.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import trange  # type: ignore[import-untyped, unused-ignore]

import jaxops

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NAMES = ["Austin", "Florence", "Georgia", "Jordan", "Lincoln", "Orlando", "Sydney", "Victoria"]
PREFIXES = {"PER": ["Aunt", "Captain", "Doctor"], "LOC": ["Lake", "Mount", "Port"]}
OPENINGS = ["", "yesterday", "last week", "they say that", "in the end"]
CLAUSES = [
    "PER flew to LOC",
    "PER wrote to PER",
    "PER was born in LOC",
    "PER was late",
    "LOC was flooded",
    "LOC lies north of LOC",
    "LOC was home to PER",
    "we met PER near LOC",
]
_TEXT = [*NAMES, *PREFIXES["PER"], *PREFIXES["LOC"], *OPENINGS, *CLAUSES, "and"]
WORDS = sorted(set(" ".join(_TEXT).split()) - set(PREFIXES))
MAX_WORDS, EMBEDDING_SIZE, HIDDEN_SIZE, BATCH_SIZE, LEARNING_RATE = 24, 16, 24, 32, 0.02

# An I tag may only continue an entity of its own kind.
START_ALLOWED = np.array([tag[0] != "I" for tag in TAGS])
ALLOWED = np.array([[b[0] != "I" or a[2:] == b[2:] for b in TAGS] for a in TAGS])


class Sentences(NamedTuple):
    """Padded word numbers and tags [B, MAX_WORDS], and lengths [B]."""

    words: Any
    tags: Any
    lengths: Any


class Tagger(NamedTuple):
    """The model's parameters."""

    embedding: Array
    forward: jaxops.LSTMWeights
    backward: jaxops.LSTMWeights
    output: Array
    transitions: Array


def sentence(rng: np.random.Generator) -> tuple[tuple[str, str], ...]:
    """Returns the (word, tag) pairs of one random sentence."""
    template = f"{rng.choice(OPENINGS)} {' and '.join(rng.choice(CLAUSES, 2))}"
    pairs = []
    for word in template.split():
        if word not in PREFIXES:
            pairs.append((word, "O"))
            continue
        entity = [rng.choice(PREFIXES[word]), rng.choice(NAMES)][rng.integers(2) :]
        pairs += [(str(part), f"{'I' if i else 'B'}-{word}") for i, part in enumerate(entity)]
    return tuple(pairs)


def generate(rng: np.random.Generator, count: int) -> Sentences:
    """Returns `count` sentences, no two alike."""
    distinct: dict[tuple[tuple[str, str], ...], None] = {}
    while len(distinct) < count:
        distinct[sentence(rng)] = None
    words, tags = np.zeros((2, count, MAX_WORDS), np.int32)
    for row, pairs in enumerate(distinct):
        words[row, : len(pairs)] = [WORDS.index(word) for word, _ in pairs]
        tags[row, : len(pairs)] = [TAGS.index(tag) for _, tag in pairs]
    return Sentences(words, tags, np.array([len(pairs) for pairs in distinct]))


@jax.jit
def init(key: Array) -> Tagger:
    """Draws the parameters."""
    keys = jax.random.split(key, 3)
    return Tagger(
        jax.random.normal(keys[0], (len(WORDS), EMBEDDING_SIZE)),
        jaxops.LSTMWeights.init(keys[1], EMBEDDING_SIZE, HIDDEN_SIZE),
        jaxops.LSTMWeights.init(keys[2], EMBEDDING_SIZE, HIDDEN_SIZE),
        jnp.zeros((2 * HIDDEN_SIZE, len(TAGS))),
        jnp.zeros((len(TAGS), len(TAGS))),
    )


def crf_arguments(model: Tagger, batch: Sentences) -> dict[str, Any]:
    """Runs the LSTMs, and returns the keywords that all the CRF ops take."""
    run = functools.partial(jaxops.lstm, model.embedding[batch.words], lengths=batch.lengths)
    both = [run(model.forward).hidden, run(model.backward, reverse=True).hidden]
    return {
        "emissions": jnp.concatenate(both, axis=-1) @ model.output,
        "transitions": jnp.where(ALLOWED, model.transitions, -jnp.inf),
        "start": jnp.where(START_ALLOWED, 0.0, -jnp.inf),
        "lengths": batch.lengths,
    }


@jax.jit
def train_step(model: Tagger, velocity: Tagger, batch: Sentences) -> tuple[Tagger, Tagger, Array]:
    """Takes one step of gradient descent with momentum."""

    def loss(model: Tagger) -> Array:
        return -jaxops.crf_log_likelihood(tags=batch.tags, **crf_arguments(model, batch)).mean()

    value, gradient = jax.value_and_grad(loss)(model)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradient)
    return jax.tree.map(lambda p, v: p - LEARNING_RATE * v, model, velocity), velocity, value


@jax.jit
def predict(model: Tagger, batch: Sentences) -> Array:
    """Returns the best tags, and -1 for padding."""
    return jaxops.crf_decode(**crf_arguments(model, batch)).tags


def main() -> None:
    """Trains the tagger, then prints its accuracy on unseen sentences and tags one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="batches to train on")
    parser.add_argument("--seed", type=int, default=0, help="of the data and the parameters")
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    data = generate(rng, 4500)
    train, test = Sentences(*(x[:4000] for x in data)), Sentences(*(x[4000:] for x in data))
    model = init(jax.random.key(args.seed))
    velocity = jax.tree.map(np.zeros_like, model)
    for _ in (progress := trange(args.steps, desc="training")):
        rows = rng.integers(len(train.words), size=BATCH_SIZE)
        model, velocity, loss = train_step(model, velocity, Sentences(*(x[rows] for x in train)))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    tags = np.asarray(predict(model, test))
    right, real = tags == test.tags, np.arange(MAX_WORDS) < test.lengths[:, None]
    print(
        f"accuracy on {len(tags)} unseen sentences: {right[real].mean():.1%} of words, "
        f"{(right | ~real).all(1).mean():.1%} of sentences"
    )
    pairs = zip(test.words[0, real[0]], tags[0, real[0]], strict=True)
    print(" ".join(f"{WORDS[word]}/{TAGS[tag]}" for word, tag in pairs))


if __name__ == "__main__":
    main()

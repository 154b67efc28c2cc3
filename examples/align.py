"""Finds when each word of a transcript is spoken, with wav2vec 2.0 and CTC.

    python examples/align.py speech.wav "The lighthouse keeper climbed the stairs."
    python examples/align.py speech.wav transcript.txt

The audio may have any rate, sample width and number of channels.
"""

import argparse
import os
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

import jaxops

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.speech import wav2vec2
from examples.speech.wav2vec2 import Model

_SPACE = "|"


class Word(NamedTuple):
    """A word as the transcript has it, and its times in seconds."""

    text: str
    start: float
    end: float


def read_audio(file: Path, rate: int) -> np.ndarray:
    """Returns the mean of the channels, at `rate`."""
    try:
        with file.open("rb") as stream:
            samples, own_rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{file} cannot be read as audio: {error.error_string}") from None
    return soxr.resample(samples.mean(1), own_rate, rate)


def spelled(word: str, vocabulary: Mapping[str, int]) -> list[int]:
    """Returns the classes of a word, whose case, accents and punctuation do not count."""
    cased = str.upper if "A" in vocabulary else str.lower
    letters = ""
    for mark in cased(word.replace("\u2019", "'")):
        for c in mark if mark in vocabulary else unicodedata.normalize("NFKD", mark):
            if c.isalnum() and c not in vocabulary:
                raise ValueError(f"the model has no {c!r}, as in {word!r}; spell it out in letters")
            letters += c if c.isalnum() or c == "'" else "" if unicodedata.combining(c) else " "
    pieces = filter(None, (piece.strip("'") for piece in letters.split()))
    return [vocabulary[c] for c in _SPACE.join(pieces) if c in vocabulary]


def greedy_text(model: Model, logits: np.ndarray) -> str:
    labels, count = jaxops.ctc_decode(logits, blank=model.blank)
    names = {number: name for name, number in model.vocabulary.items()}
    return "".join(names[i] for i in labels[:count].tolist()).replace(_SPACE, " ").strip()


def align(model: Model, logits: np.ndarray, transcript: str) -> list[Word]:
    """A word lasts from the first frame of its first letter to the last frame of its last."""
    words = [(word, own) for word in transcript.split() if (own := spelled(word, model.vocabulary))]
    if not words:
        raise ValueError("the transcript has no words")
    labels = [label for _, own in words for label in (*own, model.vocabulary[_SPACE])][:-1]
    classes, score = map(np.asarray, jaxops.ctc_align(logits, np.array(labels), blank=model.blank))
    seconds = model.network.hop / model.rate
    if score == -np.inf:
        raise ValueError(
            f"the transcript's {len(labels)} characters cannot fit {len(logits) * seconds:.1f} s "
            "of audio; check that the two belong together"
        )
    spoken = classes != model.blank
    (starts,) = np.nonzero(spoken & (np.diff(classes, prepend=-1) != 0))
    (ends,) = np.nonzero(spoken & (np.diff(classes, append=-1) != 0))
    timed, first = [], 0
    for word, own in words:
        timed.append(
            Word(word, starts[first] * seconds, (ends[first + len(own) - 1] + 1) * seconds)
        )
        first += len(own) + 1
    return timed


def _read_transcript(given: str) -> str:
    if not (os.path.isfile(given) or given.endswith(".txt")):
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{given} is not UTF-8 ({error.reason}); save it as UTF-8") from None


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("audio", type=Path)
    parser.add_argument("transcript", help="the words, or a UTF-8 file of them")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    args = parser.parse_args(argv)
    try:
        transcript, model = _read_transcript(args.transcript), wav2vec2.load(args.model)
        logits = wav2vec2.logits(model, read_audio(args.audio, model.rate))
        print(f"Heard: {greedy_text(model, logits)}\n")
        for word in align(model, logits, transcript):
            print(f"{word.start:8.2f} {word.end:8.2f}  {word.text}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

"""Finds when each word of a transcript is spoken, with wav2vec 2.0 and CTC.

    python examples/align.py speech.wav "The lighthouse keeper climbed the stairs."
    python examples/align.py speech.wav transcript.txt

Each line gives a word's start and end in seconds, the word, and a confidence from 0 to 1. The audio
may have any rate, sample width and number of channels.
"""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

import jaxops

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.speech import wav2vec2
from examples.speech.spelling import SPACE, spelled
from examples.speech.wav2vec2 import Model

# A word with less confidence is marked.
_DOUBT = 0.1
# One word with a folder or an extension; or any text that starts or ends as a path does.
_FILE_NAME = re.compile(
    r"\S*[/\\]\S*|\S*\w\.[a-z]\w+|(~|\.{0,2}|[a-z]:)[/\\].*|.*\.(txt|text|md|lab|srt|vtt)", re.I
)


class Word(NamedTuple):
    """A word as the transcript has it, its times in seconds, and a confidence from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


def read_audio(file: Path, rate: int) -> np.ndarray:
    """Returns the mean of the channels, at `rate`."""
    # Without the file's name, soundfile goes by the header alone.
    stream = io.BytesIO(file.read_bytes())
    try:
        samples, own_rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{file} cannot be read as audio ({error.error_string.rstrip('.')}); convert it to "
            "WAV or FLAC. Raw samples have no header to give their rate and width"
        ) from None
    if not np.isfinite(samples).all():
        raise ValueError(f"{file} holds samples that are NaN or infinite")
    return soxr.resample(samples.mean(1), own_rate, rate)


def greedy_text(model: Model, logits: np.ndarray) -> str:
    labels, count = jaxops.ctc_decode(logits, blank=model.blank)
    names = {number: name for name, number in model.vocabulary.items()}
    return "".join(names[i] for i in labels[:count].tolist()).replace(SPACE, " ").strip()


def align(model: Model, logits: np.ndarray, transcript: str) -> list[Word]:
    """A word lasts from the first frame of its first letter to the last frame of its last.

    Its confidence is the geometric mean of its letters' probabilities, over their frames.
    """
    words = [(word, own) for word in transcript.split() if (own := spelled(word, model.vocabulary))]
    if not words:
        raise ValueError("the transcript has no words")
    labels = [label for _, own in words for label in (*own, model.vocabulary[SPACE])][:-1]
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
    scores = np.asarray(jaxops.log_softmax(logits))[np.arange(len(classes)), classes]
    timed, first = [], 0
    for word, own in words:
        start, end = starts[first], ends[first + len(own) - 1] + 1
        confidence = float(np.exp(scores[start:end][spoken[start:end]].mean()))
        timed.append(Word(word, start * seconds, end * seconds, confidence))
        first += len(own) + 1
    return timed


def _read_transcript(given: str) -> str:
    if not os.path.exists(given) or os.path.isdir(given):
        if _FILE_NAME.fullmatch(given):
            raise ValueError(
                f"there is no file {given}; if those are the words, put them in a file"
            )
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{given} is not UTF-8 ({error.reason}); save it as UTF-8") from None


def _print_words(words: Sequence[Word]) -> None:
    width = max(len(word.text) for word in words)
    for text, start, end, confidence in words:
        mark = " ?" if confidence < _DOUBT else ""
        print(f"{start:8.2f} {end:8.2f}  {text:{width}}  {confidence:.2f}{mark}")
    if doubtful := sum(word.confidence < _DOUBT for word in words):
        print(
            f"\n{doubtful} of {len(words)} words, marked ?, have a confidence below {_DOUBT}; "
            "check that the transcript says what the audio does",
            file=sys.stderr,
        )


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
        _print_words(align(model, logits, transcript))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

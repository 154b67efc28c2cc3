"""The alignment example, on words from espeak-ng with known pauses between them."""

import re
import subprocess

import numpy as np
import pytest

pytestmark = pytest.mark.model
MODEL, RATE = "facebook/wav2vec2-base-960h", 16000
WORDS, PAUSES = ["hello", "people", "don't", "remember", "everything"], [0.5, 0.4, 0.9, 0.3, 0.6]
TRANSCRIPT = "\u201cHello, PEOPLE \u2014 don\u2019t rem\u00e9mber everything!\u201d"


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Returns the samples, and each word's start and end."""
    from examples.align import read_audio

    file, samples, spans = tmp_path_factory.mktemp("speech") / "word.wav", np.zeros(0, "f"), []
    for word, pause in zip(WORDS, PAUSES, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file, word], check=True)
        sound = read_audio(file, RATE)
        loud = np.flatnonzero(abs(sound) > 0.005)
        start = len(samples) + int(pause * RATE)
        samples = np.concatenate(
            [samples, np.zeros(start - len(samples), "f"), sound[loud[0] : loud[-1]]]
        )
        spans.append((start / RATE, len(samples) / RATE))
    return np.pad(samples, (0, RATE // 2)) * 0.7, np.array(spans)


@pytest.fixture(scope="module")
def model():
    from examples.speech import wav2vec2

    return wav2vec2.load(MODEL)


def assert_within(times, spans):
    """Each word lies in its own sound, to a tenth of a second, and covers its middle."""
    middle = spans.mean(1)
    assert ((spans[:, 0] - 0.1 < times[:, 0]) & (times[:, 0] < middle)).all()
    assert ((middle < times[:, 1]) & (times[:, 1] < spans[:, 1] + 0.1)).all()


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [(16000, 1, "PCM_16"), (44100, 2, "PCM_24"), (22050, 1, "FLOAT")],
)
def test_the_words_fall_between_the_pauses(rate, channels, subtype, speech, tmp_path, capsys):
    import soundfile
    import soxr

    from examples import align

    samples = soxr.resample(speech[0], RATE, rate)[:, None] * [0, 1][-channels:]
    soundfile.write(tmp_path / "a.wav", samples, rate, subtype)
    (tmp_path / "a.txt").write_text(TRANSCRIPT + "\r\n", encoding="utf-8-sig")
    align.main([str(tmp_path / "a.wav"), str(tmp_path / "a.txt") if channels > 1 else TRANSCRIPT])
    printed = capsys.readouterr().out
    assert "REMEMBER EVERYTHING" in printed
    rows = re.findall(r"^ +(\S+) +(\S+)  (\S+) +([\d.]+)$", printed, re.MULTILINE)
    assert [row[2] for row in rows] == TRANSCRIPT.replace("\u2014", "").split()
    assert_within(np.float64([row[:2] for row in rows]), speech[1])


def test_a_recording_of_several_windows(speech, model, monkeypatch):
    from examples import align
    from examples.speech import wav2vec2

    monkeypatch.setattr(wav2vec2, "_WINDOW", 300)
    monkeypatch.setattr(wav2vec2, "_CONTEXT", 50)
    samples, spans = speech
    logits = wav2vec2.logits(model, np.tile(samples, 2))
    assert len(logits) == (2 * len(samples) - 400) // 320 + 1 > 500
    times = np.array([word[1:3] for word in align.align(model, logits, " ".join(WORDS * 2))])
    assert_within(times, np.concatenate([spans, spans + len(samples) / RATE]))


@pytest.mark.parametrize(
    ("transcript", "message"),
    [("hello " * 9, "53 characters cannot fit 0.4 s"), ("in 1969", "no '1'"), (" ?! ", "no words")],
)
def test_a_transcript_that_cannot_be_aligned(transcript, message, model):
    from examples import align

    with pytest.raises(ValueError, match=message):
        align.align(model, np.zeros((20, 32), "f"), transcript)


@pytest.mark.parametrize("name", ["a.wav", "a.raw", "a.RAW", "a.pcm", "a"])
def test_audio_without_a_header(name, speech, tmp_path):
    from examples import align

    (tmp_path / name).write_bytes(np.int16(speech[0] * 32767).tobytes())
    with pytest.raises(ValueError, match=r"cannot be read as audio.*convert it"):
        align.read_audio(tmp_path / name, RATE)


def test_other_words_are_marked(speech, model, capsys):
    from examples import align
    from examples.speech import wav2vec2

    logits = wav2vec2.logits(model, speech[0])
    words = align.align(model, logits, "hello giraffes don't climb everything")
    assert [word.confidence > 0.1 for word in words] == [True, False, True, False, True]
    align._print_words(words)
    printed = capsys.readouterr()
    assert re.findall(r"(\S+) +\S+ \?", printed.out) == ["giraffes", "climb"]
    assert "2 of 5 words" in printed.err


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        *((f"don{mark}t", "don't") for mark in "\u2019\u2018\u02bc\u00b4`\u2032\uff07"),
        *((f"light{mark}house", "lighthouse") for mark in "\u00ad\u200d\u2060\ufeff"),
        ("\u2018well\u2011known\u2019", "well|known"),
        ("Søren", "soren"),
        ("Łódź", "lodz"),
        ("Ærøskøbing", "aeroskobing"),
        ("Þórður", "thordur"),
        ("Straße", "strasse"),
        ("D\u0131yarbak\u0131r", "diyarbakir"),
        ("\ufb01ance\u0301e", "fiancee"),
    ],
)
@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_spelling(written, plain, case):
    from examples.speech.spelling import spelled

    letters = case("|'abcdefghijklmnopqrstuvwxyz")
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    assert "".join(letters[i] for i in spelled(written, vocabulary)) == case(plain)


def test_a_letter_that_the_model_has_is_kept():
    from examples.speech.spelling import spelled

    assert spelled("Øe\u0301", {"o": 0, "e": 1, "ø": 2, "é": 3}) == [2, 3]


def test_a_missing_file_is_not_taken_for_the_words():
    from examples import align

    for name in ("words.txt", "a.lab", "take.transcript", "My Words.TXT", "texts/a", "./my words"):
        with pytest.raises(ValueError, match="there is no file"):
            align._read_transcript(name)
    for words in ("Hello.", "U.S.A.", "See example.com", "this and/or that", "docs"):
        assert align._read_transcript(words) == words


@pytest.mark.torch
def test_the_logits_equal_those_of_transformers(speech, model):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    from examples.speech import wav2vec2

    read = transformers.Wav2Vec2FeatureExtractor.from_pretrained(MODEL)
    with torch.no_grad():
        inputs = read(speech[0], sampling_rate=RATE, return_tensors="pt")
        expected = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL)(**inputs).logits[0]
    np.testing.assert_allclose(wav2vec2.logits(model, speech[0]), expected, atol=5e-3)

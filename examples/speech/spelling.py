"""Spells written words in a speech model's letters."""

import re
import unicodedata
from collections.abc import Mapping

SPACE = "|"
# Curly quotes, modifier letters, accents and a prime: all are typed for an apostrophe.
_APOSTROPHES = "\u2018\u2019\u201b\u02b9\u02bb\u02bc\u02bd\u00b4`\u2032\uff07"
_ZERO_WIDTH_SPACE = "\u200b"
# Latin letters that are not another letter with a mark.
_RESPELLED = {"æ": "ae", "œ": "oe", "ß": "ss", "þ": "th", "ð": "d", "ŋ": "ng", "ə": "e"}
_MARKED_LETTER = re.compile(r"LATIN \w+ LETTER (?:DOTLESS )?([A-Z])(?: WITH .*)?")


def spelled(word: str, vocabulary: Mapping[str, int]) -> list[int]:
    """Returns the classes of a word, whose case, accents and punctuation do not count."""
    cased = str.upper if "A" in vocabulary else str.lower
    letters = ""
    for mark in cased(unicodedata.normalize("NFC", word)):
        for c in mark if mark in vocabulary else cased(_plain(mark)):
            kind = unicodedata.category(c)
            if c == "'" or (kind[0] in "LMN" and c in vocabulary):
                letters += c
            elif c.isalnum():
                raise ValueError(f"the model has no {c!r}, as in {word!r}; spell it out in letters")
            # Accents and invisible characters, such as a soft hyphen, do not end a word.
            elif (kind[0] != "M" and kind != "Cf") or c == _ZERO_WIDTH_SPACE:
                letters += " "
    pieces = filter(None, (piece.strip("'") for piece in letters.split()))
    return [vocabulary[c] for c in SPACE.join(pieces) if c in vocabulary]


def _plain(mark: str) -> str:
    """Returns a character's nearest plain letters, and then its accents."""
    if mark in _APOSTROPHES:
        return "'"
    plain = ""
    for c in unicodedata.normalize("NFKD", mark):
        # A stroke, as in ø or ł, shows only in the letter's name.
        marked = _MARKED_LETTER.fullmatch(unicodedata.name(c, ""))
        plain += marked[1] if marked else "'" if c in _APOSTROPHES else _RESPELLED.get(c.lower(), c)
    return plain

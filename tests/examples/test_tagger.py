import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_tagger_learns(monkeypatch, capsys):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys, "argv", ["tagger.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tagger.py"), run_name="__main__")
    accuracy, tagged = capsys.readouterr().out.splitlines()
    assert float(re.search(r"([\d.]+)% of sentences", accuracy)[1]) > 95
    assert re.fullmatch(r"(\w+/O ?|\w+/B-(PER|LOC) ?(\w+/I-\2 ?)?)+", tagged)

import subprocess
import sys
from pathlib import Path


def test_batches_shard_on_auto_and_explicit_meshes_and_in_shard_map():
    command = [sys.executable, "-m", "tests.sequences.sharded"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Finds a checkpoint's files, in a folder or on Hugging Face."""

import difflib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
TEMPLATE = "chat_template.jinja"


class Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"config.json has no {key}")


def read_json(file: Path) -> Config:
    """Returns the file's object, or an empty one where there is no file."""
    try:
        return Config(json.loads(file.read_bytes()) if file.exists() else {})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None


def find(name: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """Returns the folder `name`, or else downloads these files and the weights."""
    folder = Path(os.path.expanduser(name))
    if folder.is_file():
        raise ValueError(f"--model {name} is a file; pass the folder that holds config.json")
    remote = not folder.is_dir()
    if remote:
        folder = _download(name, [*needed, *optional, WEIGHTS, _INDEX])
    for file in needed:
        if not (folder / file).is_file():
            raise ValueError(f"{name} has no {file}")

    def complete(files: Sequence[str]) -> None:
        if remote and (missing := [file for file in files if not (folder / file).is_file()]):
            _download(name, missing, revision=folder.name)

    complete([_entry(folder)])
    complete(weight_files(folder))
    return folder


def weight_files(folder: Path) -> list[str]:
    """Returns the files that transformers would read, so no variant and no stale shard."""
    entry = _entry(folder)
    if not entry.endswith(".index.json"):
        return [entry]
    shards = read_json(folder / entry).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{folder / entry} is missing, or has no weight_map")
    return sorted(set(map(str, shards.values())))


def _entry(folder: Path) -> str:
    """Returns the one file that holds or lists the weights."""
    if named := read_json(folder / "config.json").get("transformers_weights"):
        return str(named)
    for file in (WEIGHTS, _INDEX):
        if (folder / file).is_file():
            return file
    raise ValueError(f"{folder} has neither {WEIGHTS} nor {_INDEX}")


def _download(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except HFValidationError:
        problem = "it is no name for a model on Hugging Face"
    except GatedRepoError:
        problem = "the model is gated; accept its terms on Hugging Face, and run `hf auth login`"
    except RepositoryNotFoundError:
        problem = "Hugging Face has no public model of that name"
    except Exception as error:  # The hub's HTTP and Xet clients share no narrower class.
        reason = str(error).partition("\n")[0] or type(error).__name__
        problem = f"its download failed ({reason}); check the name and the network, and run again"
    path = Path(os.path.expanduser(name))
    beside = [other.name for other in path.parent.glob("*") if other.is_dir()]
    near = difflib.get_close_matches(path.name, beside, n=1)
    hint = f" (did you mean {path.parent / near[0]}?)" if near else ""
    raise ValueError(f"--model {name} is not a folder{hint}, and {problem}")

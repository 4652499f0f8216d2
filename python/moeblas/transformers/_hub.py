"""Finds a model's files: on this machine, or on the Hugging Face hub through its client and cache."""

from __future__ import annotations

import functools
import glob
import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from .._model import FilePath

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def local_path(path: FilePath, gguf_file: str | None, **hub_options: Any) -> Path:
    """As in transformers, a name that exists here wins over a repository."""
    names_file = gguf_file is None and str(path).endswith((".gguf", ".safetensors", ".json"))
    if not isinstance(path, str) or names_file or os.path.lexists(path) or not _REPOSITORY.fullmatch(path):
        os.stat(path)  # or an empty name would mean the current folder
        return Path(os.fsdecode(path), gguf_file or "")
    download = functools.partial(huggingface_hub.snapshot_download, path, **hub_options)
    try:
        if gguf_file is None:
            return _download_safetensors(download)
        return Path(download(allow_patterns=_PART_NUMBER.sub("-?????", glob.escape(gguf_file))), gguf_file)
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(f"{path!r} is neither a local path nor a repository that you can read") from error


def _download_safetensors(download: functools.partial[str]) -> Path:
    """Only the files that the model uses, since many repositories hold it in several forms."""
    folder = Path(download(allow_patterns="*.json", ignore_patterns="*/*"))
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{download.args[0]!r} has no config.json: for a GGUF model, pass gguf_file")

    def fetch(*names: str) -> None:
        # The folder is named for its commit, so a branch that moves meanwhile cannot mix two models.
        download(allow_patterns=[glob.escape(name) for name in names], revision=folder.name)

    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    for name in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        fetch(name)
        if (folder / name).exists():
            if name.endswith(".json"):
                fetch(*set(json.loads((folder / name).read_bytes()).get("weight_map", {}).values()))
            return folder
    raise FileNotFoundError(f"{download.args[0]!r} has no {named or 'model.safetensors, and no index of its shards'}")

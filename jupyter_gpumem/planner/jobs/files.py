"""Reads a model's small JSON files, from a folder or the hub, and says why one cannot be had."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from jupyter_gpumem.planner.errors import PlanError

_INSTEAD = "Or pass a folder that has its config.json."
_TOO_MANY_REQUESTS = 429


class Files:
    def __init__(self, name: str) -> None:
        self.name = name
        # The libraries would wait and ask again, for each file. The cache may have it at once.
        self._outage = None if os.path.exists(name) else _outage(name)
        self.only_local = self._outage is not None

    def optional(self, file: str) -> Any:
        """None where the model has no such file."""
        try:
            path = self._path(file)
        except Exception:
            return None
        return self._parsed(path) if path.is_file() else None

    def required(self, file: str) -> Any:
        try:
            path = self._path(file)
        except Exception as error:
            raise self.refusal(error) from None
        if not path.is_file():
            raise PlanError(f"The folder {self.name} has no {file}.")
        return self._parsed(path)

    def _path(self, file: str) -> Path:
        if os.path.exists(self.name):
            return Path(self.name, file)
        return Path(huggingface_hub.hf_hub_download(self.name, file, local_files_only=self.only_local))

    def _parsed(self, path: Path) -> Any:
        try:
            return json.loads(path.read_text("utf-8"))
        except ValueError as error:
            raise PlanError(f"{path.name} of {self.name} is not JSON in plain UTF-8: {error}.") from None

    def refusal(self, error: BaseException) -> PlanError:
        """transformers calls most of these a failure to connect. The errors behind its own tell them apart."""
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        if self._outage:
            chain.append(self._outage)
        return PlanError(_why_not_fetched(self.name, chain) or _why_not_read(self.name, chain))


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _outage(name: str) -> Exception | None:
    """The error, if the hub does not answer, or will not for now."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except Exception as error:
        if _status(error) in (None, _TOO_MANY_REQUESTS):
            return error
    return None


def _why_not_fetched(name: str, chain: list[BaseException]) -> str | None:
    kinds = {kind.__name__ for error in chain for kind in type(error).__mro__}
    statuses = set(map(_status, chain))
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms on its page at the hub, and log in with `hf auth login`. {_INSTEAD}"
    if "RepositoryNotFoundError" in kinds:
        return f"There is no folder and no public model on the hub named {name}. If it is private, run `hf auth login`."
    if statuses & {401, 403}:
        return f"The hub refused to give the config of {name}. The name may be unknown, private or gated. {_INSTEAD}"
    if _TOO_MANY_REQUESTS in statuses:
        return f"The hub has had too many requests from here. Wait, or log in with `hf auth login`. {_INSTEAD}"
    if "LocalEntryNotFoundError" in kinds or "couldn't connect" in str(chain[0]):
        return f"The hub cannot be reached, and the config of {name} is not in the cache. Check the network. {_INSTEAD}"
    return None


def _why_not_read(name: str, chain: list[BaseException]) -> str:
    text = str(chain[0])
    if "trust_remote_code" in text:
        return needs_code(name)
    for cause in chain:
        if isinstance(cause, (json.JSONDecodeError, UnicodeDecodeError)):
            return f"The config of {name} is not JSON in plain UTF-8, so transformers cannot read it: {cause}."
    if "model_type" in text and "Unrecognized" in text:
        return f"{name} has no config.json with a `model_type`. For an adapter or a GGUF file, plan its base model."
    if "does not recognize" in text:
        return f"transformers {transformers.__version__} does not know the architecture of {name}. Try a later version."
    return f"The config of {name} cannot be read: {text.splitlines()[0] if text else repr(chain[0]):.300}"


def needs_code(name: str) -> str:
    return f"{name} needs code from the hub, which is never run. Build the model yourself, and use `estimate()`."

"""Ask the Hub about a checkpoint: three requests at most for a chat model, and never for longer than a deadline."""

import atexit
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import quote

from instinct_serve import __version__, background, packages
from instinct_serve.errors import Refusal
from instinct_serve.models import documents, file_sets, remembered
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.config import Unreadable, section
from instinct_serve.models.token import hub_token

REQUEST_SECONDS = 10.0
TOTAL_SECONDS = 20.0
RETRY_SECONDS = 1.0
_MAX_INDEX_BYTES = 128 * 2**20
_TRY_AGAIN = "Try again later, or name a folder on the GPU host. HF_ENDPOINT and HTTPS_PROXY choose the route."
_T = TypeVar("_T")
_importing = threading.Lock()
# OpenSSL crashes if the process ends while a thread is loading certificates.
atexit.register(_importing.acquire, timeout=2)


def load_client() -> None:
    """Loading the library takes about as long as an SSH login, so it can be done during one. Makes no request."""
    # It imports its parts lazily and in circles, which threads must not do at once.
    with _importing:
        if packages.available("huggingface_hub"):
            from huggingface_hub import constants, get_session

            # The library would spend a request of its own, and up to seconds, on telemetry.
            constants.HF_HUB_DISABLE_TELEMETRY = True
            get_session()


def ask_hub(model_id: str, revision: str | None) -> Checkpoint:
    result = _in_time(model_id, lambda repository: _read(repository, revision))
    remembered.remember(result, model_id, revision)
    return result


def ask_hub_for_adapter(model_id: str) -> Checkpoint:
    return _in_time(model_id, _read_adapter)


def _in_time(model_id: str, read: Callable[["_Repository"], Checkpoint]) -> Checkpoint:
    try:
        packages.require("huggingface_hub")
    except Refusal as refusal:
        raise Unreadable(refusal.message, refusal.fix) from None
    load_client()
    repository = _Repository(model_id)
    # Timeouts on a socket bound neither a name look-up nor an answer that drips, so the deadline is kept here.
    reading = background.start(lambda: read(repository))
    if not wait([reading], TOTAL_SECONDS).done:
        raise Unreadable(f"The Hub did not answer about {model_id} within {TOTAL_SECONDS:g} s.", _TRY_AGAIN)
    return reading.result()


@dataclass(frozen=True)
class _Info:
    id: str
    sha: str
    gated: bool
    sizes: dict[str, Any]
    config: Mapping[str, Any]

    @classmethod
    def of(cls, text: str) -> "_Info":
        said = json.loads(text)
        sizes = {file["rfilename"]: file.get("size") for file in said.get("siblings") or ()}
        return cls(said.get("id", ""), said.get("sha", ""), bool(said.get("gated")), sizes, section(said, "config"))


class _Repository:
    """The requests. Each failure leaves as a Refusal."""

    def __init__(self, model_id: str) -> None:
        from huggingface_hub import constants

        self.model_id = model_id
        self.commit = ""
        self._token = hub_token()
        if self._token and not re.fullmatch(r"[!-~]+", self._token):
            fix = "Copy it again into HF_TOKEN, or run `hf auth login`."
            raise Refusal("usage", "The Hub token holds a space or a character that no token has.", fix)
        self._endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or constants.ENDPOINT

    def info(self, revision: str | None) -> _Info:
        """What HfApi.model_info asks. Importing HfApi would take longer than the request does."""
        at = f"/revision/{quote(revision, safe='')}" if revision else ""
        info = self._ask(lambda: _Info.of(self._get(f"api/models/{self.model_id}{at}?blobs=true", _MAX_INDEX_BYTES)))
        if not (info.id and info.sha):
            raise Unreadable(f"The Hub's answer about {self.model_id} names no commit.", _TRY_AGAIN)
        self.model_id, self.commit = info.id, info.sha
        return info

    def sizes(self, recursive: bool) -> dict[str, int]:
        """For mirrors, which leave sizes out of the first answer."""
        with _importing:
            from huggingface_hub import HfApi

        api = HfApi(endpoint=self._endpoint, token=self._token or False)
        entries = self._ask(lambda: list(api.list_repo_tree(self.model_id, revision=self.commit, recursive=recursive)))
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def text(self, name: str, limit: int = documents.MAX_BYTES) -> str:
        """Not through hf_hub_download, which would ask twice and leave a part of a snapshot in the user's cache."""
        return self._ask(lambda: self._get(f"{self.model_id}/resolve/{self.commit}/{quote(name)}", limit))

    def _get(self, path: str, limit: int) -> str:
        from huggingface_hub import get_session
        from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

        headers = {"User-Agent": f"instinct-serve/{__version__}"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        with get_session().stream("GET", f"{self._endpoint}/{path}", headers=headers, timeout=REQUEST_SECONDS) as reply:
            if reply.is_error:
                reply.read()
            hf_raise_for_status(reply)
            body = bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > limit:
                    break
        return body.decode(errors="replace")

    def _ask(self, request: Callable[[], _T], may_retry: bool = True) -> _T:
        try:
            return request()
        # The HTTP library differs between releases of huggingface_hub, and a proxy's page can break any parser.
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 0)
            if not (may_retry and (status == 429 or status >= 500)):
                raise self._refusal(error, status) from None
        time.sleep(RETRY_SECONDS)
        return self._ask(request, may_retry=False)

    def _refusal(self, error: Exception, status: int) -> Refusal:
        """The error's own text is left out: it can quote the token."""
        from huggingface_hub import errors

        model_id, page = self.model_id, f"https://huggingface.co/{self.model_id}"
        log_in = "set HF_TOKEN or run `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            why = "this token has no access" if self._token else "no token is set"
            fix = f"Accept the licence at {page}, then {log_in} with that account's token."
            return Refusal("gated_model", f"{model_id} is gated and {why}.", fix)
        if isinstance(error, errors.RevisionNotFoundError):
            return Refusal("model_not_found", f"{model_id} has no such revision.", f"See its branches at {page}.")
        # Without a token, the Hub answers 401 for a model that does not exist.
        is_hidden = status == 401 and not self._token
        if is_hidden or isinstance(error, errors.RepositoryNotFoundError | errors.DisabledRepoError):
            fix = f"Check the spelling. For a private model, {log_in}. For a folder, start with / or ./"
            hub = "The Hub at HF_ENDPOINT" if os.environ.get("HF_ENDPOINT") else "The Hub"
            return Refusal("model_not_found", f"{hub} has no model {model_id} that you can see.", fix)
        if status == 401:
            fix = f"Make a new token at https://huggingface.co/settings/tokens, then {log_in}."
            return Refusal("gated_model", f"The Hub rejects the token, so {model_id} cannot be fetched.", fix)
        if status == 429:
            fix = "Wait a few minutes." if self._token else f"Wait a few minutes, or {log_in} for a higher limit."
            return Unreadable(f"The Hub limits your requests (HTTP 429), so {model_id} was not read.", fix)
        problem = f"HTTP {status}" if status else type(error).__name__
        return Unreadable(f"The Hub gave no usable answer about {model_id} ({problem}).", _TRY_AGAIN)


def _read(repository: _Repository, revision: str | None) -> Checkpoint:
    info = repository.info(revision)
    model_id = repository.model_id
    sizes = info.sizes
    if file_sets.is_adapter(sizes):
        adapter = documents.optional_json(repository.text("adapter_config.json")) or {}
        raise file_sets.adapter_refusal(model_id, adapter.get("base_model_name_or_path"))
    name = file_sets.require_model(model_id, sizes)
    known = remembered.recall(model_id, repository.commit)
    if known and not info.gated:
        return replace(known, source="hub", gated=False)
    # This request also shows whether the token passes the gate.
    config = documents.parse_config(model_id, name, repository.text(name))
    if known:
        return replace(known, source="hub", gated=True)

    # The third request goes to whatever matters most among the things still unknown.
    weights, index = file_sets.weight_candidates(sizes)
    tokenizer, missing = None, file_sets.missing_shards(weights) if file_sets.is_one_series(weights) else 0
    if None in sizes.values():
        sizes = repository.sizes(recursive="modules.json" in sizes)
    elif index and not file_sets.is_one_series(weights):
        shards = section(documents.optional_json(repository.text(index, _MAX_INDEX_BYTES)) or {}, "weight_map")
        missing = len(set(map(str, shards.values())) - sizes.keys())
        weights = sorted(set(map(str, shards.values())) & sizes.keys()) or weights
    elif "hf_quant_config.json" in sizes and not config.get("quantization_config"):
        config = documents.with_quantizer(config, repository.text("hf_quant_config.json"))
    elif "tokenizer_config.json" in sizes and documents.SENTENCE_CONFIG not in sizes:
        tokenizer = documents.optional_json(repository.text("tokenizer_config.json"))
    if missing:
        message = f"{model_id} is incomplete on the Hub: {missing} of its weight files are missing."
        raise Refusal("model_not_found", message, "Wait for its upload to finish, or give `-- --revision` a whole one.")
    if not weights or not all(sizes.get(name) for name in weights):
        raise Unreadable(f"The Hub does not give the size of the weights of {model_id}.", _TRY_AGAIN, config)

    sentence = repository.text(documents.SENTENCE_CONFIG) if documents.SENTENCE_CONFIG in sizes else None
    config = documents.with_input_limit(config, sentence, tokenizer)
    quoted = info.config.get("chat_template_jinja")
    texts = {"chat_template.jinja": quoted} if isinstance(quoted, str) else {}
    template = documents.chat_template(sizes, texts, tokenizer or section(info.config, "tokenizer_config"))
    return Checkpoint(
        model_id=model_id,
        revision=repository.commit,
        source="hub",
        config=config,
        weight_bytes=sum(sizes[name] for name in weights),
        files=file_sets.needed_files(sizes, weights),
        gated=info.gated,
        special_tokens=documents.special_tokens(tokenizer),
        chat_template=template if tokenizer else template or None,
    )


def _read_adapter(repository: _Repository) -> Checkpoint:
    """All of its files count, since vLLM fetches an adapter's whole repository."""
    info = repository.info(None)
    sizes = repository.sizes(recursive=True) if None in info.sizes.values() else info.sizes
    weights = file_sets.adapter_weights(info.id, sizes)
    config = documents.parse_adapter_config(info.id, repository.text(file_sets.ADAPTER_CONFIG))
    return Checkpoint(info.id, info.sha, "hub", config, sizes[weights], tuple(sorted(sizes.items())), gated=info.gated)

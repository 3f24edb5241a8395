"""Read what a report on our predictions needs from a running server."""

import re

from instinct_serve.diagnosis.entries import Passage, read_records
from instinct_serve.diagnosis.phases import CACHE_LINES, logged_cache
from instinct_serve.diagnosis.setup import read_setup
from instinct_serve.formats.prediction_report import Observed
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.recipes.catalog import load_catalog
from instinct_serve.recipes.lookup import known_ids
from instinct_serve.serving.http import Server

_WEIGHTS = r"(?:Model loading|Loading model weights) took (\d+(?:\.\d+)?) Gi?B"


def observed(server: Server, checkpoint: Checkpoint | None) -> Observed:
    lines = server.runtime.search_log(server.container, f"{CACHE_LINES}|loading took|weights took|LLM engine|version ")
    model = server.plan.spec.model.lower()
    return Observed(
        checkpoint=checkpoint,
        is_public=any(model == known for _, known, _ in known_ids(load_catalog(offline=True))),
        vllm_version=read_setup(Passage(read_records(lines))).software.get("vLLM"),
        # The prediction is for the fullest GPU.
        weights_gb=max(map(float, re.findall(_WEIGHTS, "\n".join(lines))), default=None),
        cache=logged_cache(lines),
    )

"""The speed that `models` lists, against the prediction that reads the checkpoint."""

import json
import statistics

import pytest

from instinct_serve.formats.model_list import listed
from instinct_serve.hardware import named_hardware
from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.settings import EngineSettings
from instinct_serve.models.speed import Workload, timed
from instinct_serve.models.speed_rough import rough_tokens_per_s
from instinct_serve.models.speed_work import work_of
from instinct_serve.recipes.catalog import load_catalog
from instinct_serve.recipes.sync import sync
from recipes.support import CORPUS, STABLE

MI300X = named_hardware("mi300x")


def test_it_follows_bandwidth_precision_and_experts():
    dense = rough_tokens_per_s(70, 70, "bf16", MI300X, 1)
    assert 0.5 < dense / (5300 / 140) < 1  # under the limit that reading the weights sets
    assert rough_tokens_per_s(70, 70, "int4", MI300X, 1) < dense < rough_tokens_per_s(70, 70, "fp8", MI300X, 1)
    assert dense < rough_tokens_per_s(70, 70, "bf16", named_hardware("mi355x"), 1)
    assert (
        dense < rough_tokens_per_s(70, 70, "bf16", MI300X, 2) < 2 * dense < rough_tokens_per_s(70, 3, "bf16", MI300X, 1)
    )


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the recipes and configs in ../shared")
def test_it_stays_near_the_full_prediction():
    sync(str(CORPUS / "recipes"), STABLE)
    index = json.loads((CORPUS / "configs/INDEX.json").read_text())
    files, ratios = {entry["hf_id"]: name for name, entry in index.items()}, {}
    for model in listed(load_catalog(offline=True), MI300X, 8, "")["models"]:
        name, entry = model["model_id"], index.get(files.get(model["model_id"]), {})
        size = entry.get("checkpoint_bytes") or round((entry.get("checkpoint_gib") or 0) * 2**30)
        if size and model["rough_tokens_per_s"]:
            checkpoint = Checkpoint(
                name, None, "folder", json.loads((CORPUS / "configs" / files[name]).read_text()), size
            )
            work = work_of(checkpoint, MI300X, EngineSettings(tp=model["gpus"]))
            ratios[name] = round(model["rough_tokens_per_s"] / timed(work, Workload(1))[1], 2)
    print(len(ratios), statistics.median(ratios.values()), ratios)
    assert len(ratios) >= 15 and min(ratios.values()) > 0.6 and max(ratios.values()) < 2

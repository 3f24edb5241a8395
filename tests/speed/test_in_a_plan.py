"""What `plan` says of speed."""

import json
import re

import pytest

from cli.in_process import done, serve
from instinct_serve import Client, Request
from instinct_serve.formats.measurements import remember_measurement
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.models.speed import Workload
from instinct_serve.tuning.edits import Edit
from instinct_serve.tuning.winners import Winner, remember_winner
from planning.ladder_support import AWQ, EXPERTS, FP8, Shelf, plan, warned
from recipes.support import MODEL


@pytest.fixture
def shelf(hub, tmp_path):
    shelf = Shelf(hub, tmp_path)
    shelf.checkpoint(130)
    return shelf


def figures(planned):
    return [float(one.replace(",", "")) for one in re.findall(r"\d[\d,.]*", planned["predicted_speed"])]


def test_the_line_is_the_range_that_size_gives(shelf, tmp_path):
    planned, hardware = plan(gpus=1), ("--gpu", "mi300x", "--gpu-count", 1)
    alone, many = (done(serve("size", MODEL, *hardware, "--concurrency", count))["layouts"][0] for count in (1, 32))
    expected = [*alone["output_tokens_per_s_range"], *many["output_tokens_per_s_range"], 32, 1024]
    assert figures(planned) == pytest.approx(expected, rel=0.05)
    assert "tokens/s for one user" in serve("plan", MODEL, *hardware, "--format", "text").stdout
    (tmp_path / "printed.json").write_text(json.dumps(planned))
    assert read_plan(tmp_path / "printed.json").spec.model == MODEL


def test_it_keeps_within_what_the_plan_can_serve(shelf):
    assert figures(plan("--max-model-len", 512, "--", "--max-num-seqs", 4))[-2:] == [4, 256]
    assert len(figures(plan("--", "--max-num-seqs", 1))) == 3


@pytest.mark.parametrize("flags", [("--nodes", 2), ("--pp", 2), ("--memory", 170)])
def test_what_the_prediction_does_not_cover_has_no_line(shelf, flags):
    assert {"vllm_args", "predicted_speed"} & plan(*flags).keys() == {"vllm_args"}


@pytest.mark.parametrize(
    ("weights_gb", "config", "is_slower"),
    [(37, AWQ, True), (66, FP8, False), (130, {}, False), (40, AWQ | EXPERTS, True), (140, AWQ | EXPERTS, False)],
)
def test_a_precision_that_is_slower_than_a_larger_one_is_warned_of(shelf, weights_gb, config, is_slower):
    shelf.checkpoint(weights_gb, **config | ({"hidden_size": 2048} if "num_experts" in config else {}))
    assert warned(plan(gpus=1), "slow kernel") == is_slower


def test_a_fast_measurement_takes_the_warning_away(shelf):
    shelf.checkpoint(37, **AWQ)
    remember_measurement(Client().plan(Request(MODEL, gpu="mi300x")), Workload(1), 20, 50)
    planned = plan(gpus=1)
    assert "calibrated" in planned["predicted_speed"] and figures(planned)[0] < 50 < figures(planned)[1]
    assert not warned(planned, "slow kernel")


def test_an_earlier_winner_is_offered_and_not_applied(shelf):
    before = Client().plan(Request(MODEL, gpu="mi300x"))
    remember_winner(before, Workload(32), Winner(Workload(32), Edit({"--block-size": "32"}), 900))
    planned = plan(gpus=1)
    assert warned(planned, "with `-- --block-size=32`") and "--block-size" not in planned["vllm_args"]
    assert not warned(plan("--", "--block-size=32", gpus=1), "`tune`")


def test_what_costs_accuracy_is_offered_and_not_taken(shelf):
    shelf.checkpoint(140)
    planned = plan("--goal", "throughput")
    assert warned(planned, "`-- --kv-cache-dtype fp8` and `--env VLLM_ROCM_QUICK_REDUCE_QUANTIZATION=INT4`")
    assert "fp8" not in planned["command"] and "QUICK_REDUCE" not in planned["command"]
    assert not warned(plan("--goal", "throughput", "--tp", 1, "--", "--kv-cache-dtype", "fp8"), "trade accuracy")
    assert not warned(plan(), "trade accuracy") and not warned(plan("--goal", "latency", gpu="mi250"), "trade accuracy")

"""`size` on models of a chosen size. No figure is pinned: a new fit may move each."""

import json
import shlex

import pytest

from cli.in_process import done, refused, serve
from instinct_serve import Client, Refusal, Request
from instinct_serve.formats.measurements import remember_measurement
from instinct_serve.models.speed import Workload
from instinct_serve.paths import state_home
from planning.ladder_support import AWQ, EXPERTS, FP8, Shelf, layout_of, warned
from recipes.support import MODEL


@pytest.fixture
def shelf(hub, tmp_path):
    shelf = Shelf(hub, tmp_path)
    shelf.checkpoint(130)
    return shelf


def ask(*flags, gpu="mi300x"):
    return serve("size", MODEL, "--gpu", gpu, *flags)


def best(*flags, **more):
    return done(ask(*flags, **more))["layouts"][0]


def width(layout):
    low, high = layout["output_tokens_per_s_range"]
    return high / low


def test_the_fewest_gpus_that_meet_the_target_come_first_and_next_plans_them(shelf):
    result = done(ask("--concurrency", 200, "--max-tpot-ms", 50))
    enough = [one for one in result["layouts"] if one["meets_target"]]
    assert len(enough) > 1 and result["layouts"][: len(enough)] == sorted(enough, key=lambda one: one["gpus"])
    for one in enough:
        low, high = one["output_tokens_per_s_range"]
        assert one["tpot_ms"] <= 50 and one["most_requests"] >= 200 and low < one["output_tokens_per_s"] < high
        assert one["gpus"] == one["tensor_parallel_size"] * one["replicas"]
        assert one["output_tokens_per_s"] <= 200 * 1000 / one["tpot_ms"] * 1.1
    first, planned = enough[0], done(serve(*shlex.split(result["next"])[2:]))
    assert layout_of(planned) == (first["tensor_parallel_size"], 1, first["replicas"])
    assert best("--concurrency", 200, "--max-tpot-ms", 30)["gpus"] > first["gpus"]


def test_no_layout_beats_the_memory_bus(shelf):
    for one in done(ask("--concurrency", 1))["layouts"]:
        assert one["tpot_ms"] > 125 * 2**30 / one["tensor_parallel_size"] / 5.3e9


def test_speed_follows_the_load_the_length_and_the_gpu(shelf):
    def at(concurrency, *flags, gpu="mi300x"):
        return best("--tp", 4, "--gpu-count", 4, "--concurrency", concurrency, *flags, gpu=gpu)

    few, many = at(2), at(64)
    assert few["tpot_ms"] < many["tpot_ms"] and few["output_tokens_per_s"] < many["output_tokens_per_s"]
    assert at(64, "--input-len", "8K")["tpot_ms"] > many["tpot_ms"] > at(64, gpu="mi355x")["tpot_ms"]


def test_requests_beyond_the_cache_add_no_throughput(shelf):
    flags = ("--gpu-count", 1, "--input-len", 16000, "--output-len", 384)
    full = done(ask("--concurrency", 64, *flags))
    one = full["layouts"][0]
    # 16,384 tokens of this model hold 5 GiB.
    cache_gb = done(serve(*shlex.split(full["next"])[2:]))["fit"]["remaining_for_kv_gb"]
    assert (one["meets_target"], one["most_requests"]) == (False, cache_gb // 5)
    assert warned(full, "the others wait")
    assert best("--concurrency", 640, *flags)["output_tokens_per_s"] == one["output_tokens_per_s"]
    assert best("--concurrency", 64, *flags, "--", "--kv-cache-dtype", "fp8")["most_requests"] >= 2 * (cache_gb // 5)


def test_a_target_out_of_reach_is_said_to_be(shelf):
    result = done(ask("--concurrency", 8, "--max-tpot-ms", "1ms"))
    assert not any(one["meets_target"] for one in result["layouts"]) and warned(result, "No layout reaches 1 ms")


def test_tp_pins_the_layout_and_replicas_add_up(shelf):
    one, two = (done(ask("--tp", 2, "--concurrency", 16 * n, "--", "-dp", n))["layouts"] for n in (1, 2))
    assert [(each["tensor_parallel_size"], each["replicas"]) for each in (*one, *two)] == [(2, 1), (2, 2)]
    assert two[0]["most_requests"] == pytest.approx(2 * one[0]["most_requests"], rel=0.05)
    assert two[0]["output_tokens_per_s"] == pytest.approx(2 * one[0]["output_tokens_per_s"], rel=0.01)


def test_a_smaller_precision_is_ranked_by_its_speed_and_pointed_out(shelf):
    shelf.checkpoint(66, f"{MODEL}-FP8", **FP8)
    shelf.checkpoint(37, f"{MODEL}-AWQ", **AWQ)
    result = done(ask("--concurrency", 1, "--tp", 1, "--max-tpot-ms", 30))
    assert [one["precision"] for one in result["layouts"]] == ["fp8", "bf16", "int4"]
    assert warned(result, "another precision") and f"plan {MODEL}-FP8 " in result["next"]
    assert best("--concurrency", 1, "--tp", 1)["precision"] == "bf16"
    assert width(result["layouts"][2]) > width(result["layouts"][0])


def test_only_the_active_experts_are_read_for_one_user(shelf):
    dense = best("--concurrency", 1, "--tp", 1)
    shelf.checkpoint(130, **EXPERTS | {"hidden_size": 2560, "num_attention_heads": 32})
    assert best("--concurrency", 1, "--tp", 1)["tpot_ms"] < dense["tpot_ms"] / 1.5


def test_a_measurement_calibrates_that_model_and_gpu_alone(shelf):
    flags = ("--concurrency", 8, "--tp", 1, "--gpu-count", 1)
    before, other = best(*flags), best(*flags, gpu="mi325x")
    plan = Client().plan(Request(MODEL, gpu="mi300x", tp=1))
    remember_measurement(plan, Workload(8), 100, 77)
    after = best(*flags)
    assert (after["tpot_ms"], after["output_tokens_per_s"], after["calibrated"]) == (100, 77, True)
    assert width(after) < width(before) and best(*flags, gpu="mi325x") == other
    assert "calibrated" not in best(*flags, "--", "--enforce-eager")

    (stored,) = (state_home() / "measurements").iterdir()
    for damaged in ("{", "[]", json.dumps({"format": 1, "measurements": [{"tpot_ms": 0}]})):
        stored.write_text(damaged)
        assert best(*flags) == before


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ((), "usage", "--concurrency"),
        (("--concurrency", 0), "usage", "--concurrency"),
        (("--concurrency", "99999999"), "usage", "1,000,000"),
        (("--concurrency", 1, "--max-tpot-ms", "nan"), "usage", "--max-tpot-ms"),
        (("--concurrency", 1, "--input-len", "200k"), "max_len_exceeds_model", "131072"),
        (("--concurrency", 1, "--max-model-len", 1000), "usage", "raise --max-model-len"),
        (("--concurrency", 1, "--pp", 2), "usage", "no pipeline stages"),
    ],
)
def test_what_cannot_be_sized_is_refused(shelf, flags, code, words):
    assert words in refused(ask(*flags), code)


def test_people_get_a_table(shelf):
    text = ask("--concurrency", "1,000", "--format", "text").stdout
    assert "1,000 at once" in text and "x TP 8" in text and "Predicted from public runs" in text


def test_the_python_call_gives_the_commands_json(shelf):
    with Client() as client:
        sizing = client.size(Request(MODEL, gpu="mi300x"), concurrency=40, input_len=300, max_tpot_ms=60)
        printed = done(ask("--concurrency", 40, "--input-len", 300, "--max-tpot-ms", 60))
        assert sizing.to_dict() == {key: printed[key] for key in printed if key != "next"}
        assert client.plan(sizing.choices[0].request).spec.tp == printed["layouts"][0]["tensor_parallel_size"]
        with pytest.raises(Refusal, match="--concurrency"):
            client.size(Request(MODEL, gpu="mi300x"), concurrency=2.5)

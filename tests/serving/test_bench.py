"""The bandwidth limit, and the chart. test_real_vllm.py runs the measurement itself."""

from dataclasses import replace

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.cli.text import print_result
from instinct_serve.hardware import named_hardware
from instinct_serve.planning.plan import Explanation, Placement, Plan, ServerSpec
from instinct_serve.serving.bench import single_stream

MI300X = named_hardware("mi300x")  # 5.3 TB a second
PLAN = Plan(ServerSpec("acme/m", "image"), Placement("m", MI300X, ()), Explanation(bytes_read_per_token=53 * 10**9))


@pytest.mark.parametrize(
    ("plan", "limit"),
    [
        (PLAN, 100),
        (PLAN.with_spec(arguments=parse_arguments(["-tp", "4", "-pp", "2"], "user")), 400),
        (PLAN.with_placement(hardware=replace(MI300X, vram_gb=MI300X.vram_gb / 8)), 12.5),
        (PLAN.with_explanation(bytes_read_per_token=None), None),
    ],
    ids=["one GPU", "stages take turns", "a partition", "unread checkpoint"],
)
def test_the_limit(plan, limit):
    speed = single_stream(plan, time_per_token_ms=100)
    assert speed["single_stream_tokens_per_s"] == 10
    assert speed["bandwidth_limit_tokens_per_s"] == (limit and pytest.approx(limit, rel=0.01))


def test_the_chart_is_drawn_to_scale(capsys):
    times = {"time_to_first_token_ms": 30, "time_to_first_token_p99_ms": 45, "time_per_token_ms": 100, "failed": 0}
    levels = [{"concurrency": count, "output_tokens_per_s": 10 * count, **times} for count in (1, 8)]
    slow = [{"name": "eager mode", "evidence": "--enforce-eager is set.", "fix": "Leave it out."}]
    result = {"name": "vllm-m", "input_tokens": 8, "output_tokens": 8, "levels": levels, "slow_fallbacks": slow}
    print_result(result | single_stream(PLAN, 100), "bench")
    shown = capsys.readouterr().out
    assert [line.count("#") for line in shown.splitlines() if "#" in line] == [5, 40, 4, 40]
    assert "eager mode" in shown

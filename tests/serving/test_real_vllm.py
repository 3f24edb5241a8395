"""Real vLLM, on the CPU. A start takes about a minute, so each test asks several things of its one server."""

import json
import re
import shlex

import pytest
import requests

from instinct_serve import Client, Request
from recipes.support import recipe, write_checkout
from rig import cli, cpu_vllm
from rig.host import wait_until
from serving.support import User, changed, ended, inspected, leftovers, pasted, up_words

NAME = "vllm-smollm2-135m-instruct"
REAL = {"model": cpu_vllm.MODEL, "image": cpu_vllm.IMAGE}
EAGER = ("--", "--enforce-eager")


def answers_a_chat_request(up, host):
    reply = json.loads(pasted(up["curl"].replace("Hello", "What is the capital of France?").replace("512", "8"), host))
    return "Paris" in reply["choices"][0]["message"]["content"]


def test_over_openssh_it_answers_is_reused_and_can_be_measured(vllm_host):
    user = User(vllm_host, "openssh")
    up = user.up(*EAGER, **REAL)
    assert (up["state"], up["answer"]["verdict"], up["max_model_len"]) == ("ready", "right", 8192)
    assert (up["tool_call_parsed"], "chat template leaves the tools out" in up["warnings"][0]) == (False, True)
    assert vllm_host.ssh.relay.connections == 1
    assert answers_a_chat_request(up, None)
    assert user.up(*EAGER, **REAL)["reused"] is True

    # The CPU build takes a cache of 1 GiB, whatever the stand-in GPU offers, so compare tokens for each GiB.
    cache = up["kv_cache"]
    assert "much less KV cache" in up["warnings"][-1]
    assert cache["predicted_tokens"] / cache["predicted_gb"] == pytest.approx(cache["logged_tokens"], rel=0.01)

    # SmolLM2 is weak: it loses a distant fact, and that must not count as a fault.
    checks = {one["check"]: one for one in user.run("verify", NAME)["checks"]}
    passed = {name for name, one in checks.items() if one["verdict"] == "pass"}
    assert passed >= {"answer", "streaming", "structured_output"} and "image" not in checks
    assert "4 prefill chunks of 2,048" in checks["long_context"]["detail"]

    load = ["--concurrency", "1,2", "--input-len", "16", "--output-len", "8", "--rounds", "1"]
    bench = user.run("bench", NAME, *load, "--report", "-")
    assert [(level["concurrency"], level["requests"], level["failed"]) for level in bench["levels"]] == [
        (1, 1, 0),
        (2, 2, 0),
    ]
    assert 0 < bench["single_stream_tokens_per_s"] < bench["bandwidth_limit_tokens_per_s"]
    assert any("eager" in fallback["name"].lower() for fallback in bench["slow_fallbacks"])
    assert f"| {cache['logged_tokens']:,} " in bench["content"] and "- vLLM: 0." in bench["content"], bench["content"]
    print(bench["content"])

    user.run("stop", NAME)
    assert leftovers(vllm_host) == []


def test_from_python_over_paramiko_and_exposed_no_route_but_health_answers_without_the_key(vllm_host):
    with Client([vllm_host.alias], vllm_host.ssh_config, "paramiko") as client:
        plan = client.plan(Request(**REAL, expose=True, vllm_args=EAGER[1:]))
        up = client.up(plan).wait().to_dict()
    assert answers_a_chat_request(up, None)

    outside = vllm_host.url(up["port"], vllm_host.address)
    log = vllm_host.output("sh", "-c", f"docker logs {NAME} 2>&1")
    routes = {
        (path, method)
        for path, methods in re.findall(r"Route: (\S+), Methods: (.+)", log)
        for method in re.findall(r"[A-Z]+", methods)
    }
    assert {("/invocations", "POST"), ("/metrics", "GET"), ("/health", "GET")} <= routes
    routes |= {("/metrics", "GET"), ("//health/../v1/models", "GET"), ("/v1/models", "OPTIONS")}
    statuses = {
        route: requests.request(route[1], outside + route[0], json={}, timeout=30).status_code for route in routes
    }
    assert {route: status for route, status in statuses.items() if status != 401} == {("/health", "GET"): 200}
    key = {"Authorization": f"Bearer {up['api_key']}"}
    assert requests.get(f"{outside}/metrics", headers=key, timeout=30).status_code == 200
    assert up["api_key"] not in log


def test_locally_one_up_recovers_from_a_removed_flag_and_a_context_too_long_for_the_cache(vllm_host, tmp_path):
    stale = recipe(
        ["--preemption-mode", "recompute", "--max-model-len", "65536"], {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    )
    source = write_checkout(tmp_path, {cpu_vllm.MODEL: stale})
    assert cli.run_script("sync_recipes", "--source", source, "--image", cpu_vllm.IMAGE).code == 0
    up = User(vllm_host).up(*EAGER, **REAL)
    assert changed(up)[-2:] == ["--preemption-mode", "--max-model-len"]
    assert 46_000 < up["max_model_len"] <= 46_592
    assert answers_a_chat_request(up, vllm_host)


def test_three_hosts_serve_one_model_and_the_loss_of_one_ends_all(vllm_cluster):
    up = ended(cli.start_script("serve", *up_words(*vllm_cluster.flags(), "--tp", "3", "--pp", "1", *EAGER, **REAL)))
    assert (up["tensor_parallel_size"], up["answer"]["verdict"], len(up["nodes"])) == (3, "right", 3)
    assert answers_a_chat_request(up, None)

    vllm_cluster[2].docker("kill", NAME)
    failed = ended(cli.start_script("serve", "status", NAME), code=1)
    assert (failed["state"], failed["failed_host"]) == ("failed", "node2")
    assert "137" in failed["error"]["message"]
    assert all(NAME in leftovers(host) for host in vllm_cluster)
    assert ended(cli.start_script("serve", *shlex.split(failed["next"])[2:]), code=1)["failed_host"] == "node2"
    assert [leftovers(host) for host in vllm_cluster] == [[], [], []]


def test_a_bad_change_is_refused_a_failed_one_rolls_back_and_a_good_one_stays_up(vllm_host):
    user = User(vllm_host, "openssh")
    key = user.up("--port", "8123", "--expose", *EAGER, **REAL)["api_key"]
    first = inspected(vllm_host, NAME)

    def answers():
        body = json.dumps(
            {"prompt": "The capital of Italy is Rome. The capital of France is", "max_tokens": 2, "temperature": 0}
        )
        curl = ["curl", "-sm60", "127.0.0.1:8123/v1/completions", "-H", f"Authorization: Bearer {key}", "--json", body]
        return "Paris" in vllm_host.run(curl).stdout

    refused = user.run("update", NAME, "--yes", "--", "--max-num-seqs", "64", "--max-num-batched-tokens", "32", code=1)
    assert (refused["cause"], refused["rolled_back"], answers()) == ("bad_argument", True, True)
    assert inspected(vllm_host, NAME)["State"]["StartedAt"] == first["State"]["StartedAt"]

    # The config is sound, and the checkpoint has no such files.
    failed = user.run("update", NAME, "--yes", "--no-retry", "--", "--load-format", "pt", code=1)
    back = inspected(vllm_host, NAME)
    assert (failed["rolled_back"], back["Id"], answers()) == (True, first["Id"], True)
    assert back["State"]["StartedAt"] != first["State"]["StartedAt"]

    done = user.run("update", NAME, "--yes", "--max-model-len", "4096")
    assert (done["port"], done["api_key"], done["max_model_len"], answers()) == (8123, key, 4096, True)
    assert not any("could not be asked" in warning for warning in done["warnings"])
    load = user.run("status", NAME)["metrics"]
    assert (load["running"], load["preemptions"], load["time_to_first_token_ms"] > 0) == (0, 0, True)

    rows = map(str.split, vllm_host.docker("top", NAME, "-o", "pid,comm").splitlines())
    vllm_host.output("kill", "-STOP", next(row[0] for row in rows if "EngineCor" in row[1]))
    assert user.run("status", NAME, code=1)["health"] == "hung"
    wait_until(answers, "the health check to restart it", 600)
    assert user.run("status", NAME)["last_crash"]["cause"] == "engine_hung"

    vllm_host.output("kill", "-9", inspected(vllm_host, NAME)["State"]["Pid"])
    wait_until(lambda: inspected(vllm_host, NAME)["RestartCount"] == 2, "the restart")
    assert (user.run("wait", NAME)["restarts"], answers()) == (2, True)

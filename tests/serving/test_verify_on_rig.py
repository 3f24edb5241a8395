"""`verify`, and the deep checks of `up`, against the scripted server in a real container."""

import json
import shutil
from dataclasses import replace

import pytest

from instinct_serve import Client
from instinct_serve.formats import records
from instinct_serve.planning.plan import KnownFault
from serving.support import NAME, await_hold, containers, held_at, inspected, record_files, release, settle

JUNK = "!" * 48


def verdicts(result):
    return {one["check"]: one["verdict"] for one in result["checks"]}


@pytest.mark.parametrize(
    ("rule", "name"),
    [({"long_answer": JUNK}, "long_context"), ({"at": "request", "sleep": 0.2, "crowd_answer": JUNK}, "concurrent")],
    ids=["long", "concurrent"],
)
def test_junk_that_up_does_not_see_fails_verify_which_changes_nothing(remote, rule, name):
    remote.up("--expose", rules=[rule])

    def state():
        (path,) = (path for path in record_files() if path.name == "launch.json")
        # Any look moves the clock of the last sign of life.
        return inspected(remote.host)["State"]["StartedAt"], json.loads(path.read_text()) | {
            "activity": "",
            "active_at": 0,
        }

    before = state()
    remote.run("verify", NAME, "--quick")
    result = remote.run("verify", NAME, code=1)
    assert [check for check, verdict in verdicts(result).items() if verdict == "fail"] == [name]
    assert (result["error"]["code"], state()) == ("garbled_output", before)


def test_one_fixed_answer_proves_little_and_fails_nothing_even_with_no_record(me):
    me.up()
    shutil.rmtree(next(path.parent for path in record_files() if path.name == "launch.json"))
    found = verdicts(me.run("verify", NAME))
    assert (found.pop("answer"), found.pop("tool_call"), set(found.values())) == ("pass", "pass", {"inconclusive"})


def test_an_endpoint_that_is_still_loading_is_not_verified(me):
    me.up("--timeout", "0", rules=[held_at("loading")], code=75)
    await_hold(me.host)
    result = me.run("verify", NAME, code=1)
    assert (result["error"]["code"], " wait " in result["next"]) == ("not_ready", True)


def expect_wrong_long_answers():
    (launch,) = records.named()
    fault = KnownFault("long", "wrong_at_long_context", "It garbles.", "None is known.", "https://example.com")
    records.save(replace(launch, plan=launch.plan.with_explanation(known_faults=(fault,))), launch)


def test_a_known_fault_is_checked_for_once_and_a_retry_cures_it(remote, monkeypatch):
    # No rule knows this fault, so a retry's plan would lose it.
    monkeypatch.setattr("instinct_serve.planning.fit.judged", lambda plan, _: plan)
    rules = [{"recalls": True}, {"unless": "VLLM_ROCM_USE_AITER=0", "long_answer": JUNK}]
    # With no restart policy to set, the job gives no verdict of its own, however late the wait begins.
    slow = {"unless": "VLLM_ROCM_USE_AITER=0", "sleep": 3}
    remote.up("--timeout", "0", "--restart", "no", rules=[slow, *rules], code=75)
    expect_wrong_long_answers()
    with Client() as client:
        first = client.get(NAME).wait(120).launch
        assert (first.state, first.plan.spec.env["VLLM_ROCM_USE_AITER"]) == ("ready", "0")
        assert (verdicts(first.checks)["long_context"], first.checks["verified_tokens"] > 7000) == ("pass", True)

        def requests():
            return remote.host.docker("logs", NAME).count("POST")

        before = requests()
        assert client.get(NAME).wait(120).launch.checks == first.checks
        assert requests() - before <= 5  # the quick checks and the forward pass
    assert containers(remote.host) == [NAME]


def test_a_known_fault_is_checked_for_even_after_the_job_alone_accepted_the_server(remote):
    remote.up("--timeout", "0", rules=[held_at("loading"), {"recalls": True}, {"long_answer": JUNK}], code=75)
    await_hold(remote.host)
    expect_wrong_long_answers()
    release(remote.host)
    settle(remote.host)
    assert remote.run("wait", NAME, code=1)["error"]["code"] == "garbled_output"
    assert containers(remote.host) == [NAME]

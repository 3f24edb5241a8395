"""The image is asked before the weights are there, and before a running server is touched."""

import sys
from types import SimpleNamespace

import pytest

from instinct_serve.inside import preflight
from recipes.support import recipe, write_checkout
from rig import cli, scripted
from rig.host import wait_until
from serving.support import MODEL, NAME, changed, containers, inspected, leftovers
from serving.test_faults import SIZE, SLOW, cold  # noqa: F401


def answer_preflight(host, script):
    """In place of the container that asks the image."""
    wrapper = f'case "$*" in run*-preflight*) {script} ;; esac\nexec /run/original/usr/bin/docker "$@"'
    host.add_program("docker", f"#!/bin/sh\n{wrapper}\n")


def test_what_the_image_rejects_is_mended_while_the_download_has_hardly_begun(cold, hub, tmp_path):  # noqa: F811
    source = write_checkout(tmp_path, {MODEL: recipe(["--gone"])})
    assert cli.run_script("sync_recipes", "--source", source, "--image", scripted.IMAGE).code == 0
    rejects = 'echo "vllm: error: unrecognized arguments: --gone"; exit 42'
    answer_preflight(cold.host, f'case "$*" in *" --gone"*) sleep 2; {rejects} ;; esac; exit 0')
    hub.rate = SLOW
    starting = cold.up("--timeout", "0", code=75)
    while "--gone" not in changed(starting):
        starting = cold.run("wait", NAME, "--timeout", "2", code=75)
    assert (hub.bytes_sent < SIZE, containers(cold.host)) == (True, [])
    cold.run("stop", NAME)
    assert not list(cold.host.hub_cache().rglob("*.incomplete"))


def test_neither_a_cold_start_nor_a_warm_one_waits_for_it(cold, hub, tmp_path):  # noqa: F811
    answer_preflight(cold.host, f"echo asked >>{tmp_path}/asked; exec sleep 9999")
    hub.rate = SLOW
    cold.up("--timeout", "0", code=75)
    wait_until((tmp_path / "asked").exists, "the question")
    hub.rate = None
    assert cold.run("wait", NAME)["state"] == "ready"
    cold.run("stop", NAME)
    assert (cold.up()["state"], (tmp_path / "asked").read_text()) == ("ready", "asked\n")
    assert leftovers(cold.host) == [NAME]


def test_a_change_that_the_image_rejects_never_touches_the_old_server(me, tmp_path):
    me.up()
    started = inspected(me.host)["State"]["StartedAt"]
    said = "RuntimeError: HIP error: no kernel image is available for execution on the device"
    crash = f"echo instinct-preflight kernel; echo '{said}'; exit 134"
    answer_preflight(me.host, f'case "$*" in *" config,kernel "*) {crash} ;; esac')
    failed = me.run("update", NAME, "--gpus", "1", "--yes", code=1)
    assert (failed["cause"], failed["rolled_back"]) == ("no_kernel_image", True)
    assert inspected(me.host)["State"]["StartedAt"] == started
    # On the old server's own GPU no kernel is run, and the scripted image has no vLLM to ask.
    assert "could not be asked" in me.run("update", NAME, "--max-model-len", "4096", "--yes")["warnings"][0]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (SystemExit(2), 42),
        (ValueError("max_num_batched_tokens (32) must be greater than or equal to max_num_seqs (64)."), 42),
        (ValueError("Invalid repository ID or local directory specified: 'acme/draft'"), 3),
        (OSError("Can't load image processor"), 3),
        (ImportError("this image's vLLM has no cmd_init"), 3),
    ],
)
def test_only_what_is_wrong_with_the_plan_is_a_rejection(monkeypatch, error, code):
    def parsed(words):
        raise error

    monkeypatch.setattr(preflight, "parsed", parsed)
    assert preflight.verdict("config", "", []) == code


def test_a_kernel_that_fails_is_a_rejection_even_if_the_config_cannot_be_read(monkeypatch):
    def ones(*_, device):
        raise RuntimeError(f"HIP error on {device}: invalid device function")

    cuda = SimpleNamespace(device_count=lambda: 2)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7"), cuda=cuda, ones=ones))
    assert [preflight.verdict(steps, "", []) for steps in ("config", "config,kernel")] == [3, 42]

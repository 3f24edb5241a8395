"""A host that needs a proxy."""

import json
import os
import shutil

from rig import installed, scripted
from serving.support import MODEL, NAME, User, differences, variables

PROXY = "http://me:pr0xy-password@10.77.0.1:3128"


def test_a_hosts_proxy_reaches_the_container_in_both_cases_and_no_plan(me):
    me.host.set_env(HTTPS_PROXY=PROXY, http_proxy="http://127.0.0.1:3128", no_proxy=".corp")
    assert "pr0xy" not in json.dumps(me.run("plan", MODEL, "--image", scripted.IMAGE))
    me.up()
    direct = ".corp,localhost,127.0.0.1,::1"
    given = {name: value for name, value in variables(me.host).items() if name.lower().endswith("_proxy")}
    assert given == {"https_proxy": PROXY, "HTTPS_PROXY": PROXY, "no_proxy": direct, "NO_PROXY": direct}

    shutil.rmtree(os.environ["INSTINCT_HOME"])
    changed = me.run("update", NAME, "--env", "https_proxy=http://other:1", "--yes")
    assert differences(changed) == {"https_proxy": (None, "http://other:1")}
    assert "HTTPS_PROXY" not in variables(me.host)


def test_a_download_goes_through_the_hosts_proxy(gpu_host, hub):
    """The rig's Hub also answers as a proxy would, and is the only way to the mirror's name."""
    hub.add_model(MODEL, scripted.checkpoint_files())
    gpu_host.add_hf()
    gpu_host.reach(hub.url)
    gpu_host.set_env(HTTP_PROXY=hub.url)
    installed.put_on_path(gpu_host)
    words = [MODEL, "--runtime", "process", "--env", "HF_ENDPOINT=http://mirror.invalid", "--yes"]
    assert User(gpu_host, "openssh").run("up", *words)["state"] == "ready"
    asked = [one.path for one in hub.requests if one.headers["host"] == "mirror.invalid"]
    assert any(path.endswith("model.safetensors") for path in asked)
    assert [*gpu_host.hub_cache().glob("*/snapshots/*/model.safetensors")]

"""`export kubernetes`, held to Kubernetes' schemas. No cluster is involved."""

import copy
import re

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from cli.in_process import HARDWARE, done, refused, serve
from rig import scripted

VERSION = "1.37"
LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
AWKWARD = ["$(HOME)", "$$(HOME)", "$", "a$$b", "${X}", "$(", "1e3", "0o7", "y", "null", "", "a: b # c", " two\nlines "]
VARIANTS = {
    "plain": [],
    "exposed": ["--expose", "--env", "MY_SECRET", "--port", 8100],
    "own cache": ["--hf-cache", "/mnt/hub", "--no-compile-cache", "--gpu-count", 8, "--tp", 8],
    "odd name": ["--name", "7B_Model.v2-" + "x" * 80],
    "group": ["--nodes", 3, "--gpu-count", 2],
    "exposed group": ["--nodes", 2, "--expose"],
}


def export(*words, where=HARDWARE):
    text = done(serve("export", "kubernetes", "--out", "-", *where, *words))["content"]
    return {one["kind"]: one for one in yaml.safe_load_all(text)}


def pods(objects):
    if "Deployment" in objects:
        return [objects["Deployment"]["spec"]["template"]]
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def container(objects, rank=0):
    return pods(objects)[rank]["spec"]["containers"][0]


def check_schemas(objects):
    """A LeaderWorkerSet is a custom resource, so its templates are checked as the PodTemplates that they are."""
    templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in pods(objects)]
    for one in (*(one for kind, one in objects.items() if kind != "LeaderWorkerSet"), *templates):
        assert validate(one, VERSION, strict=True) == VERSION


def expanded(text, variables):
    """The kubelet's rule for arguments and variables: $$ is $, a known $(NAME) is its value, and the rest stays."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


@pytest.mark.parametrize("words", VARIANTS.values(), ids=VARIANTS)
def test_the_objects_pass_the_strict_schemas_and_refer_to_each_other(words):
    objects = export(*words)
    check_schemas(objects)
    names = {kind: one["metadata"]["name"] for kind, one in objects.items()}
    assert all(re.fullmatch(LABEL, name) for name in names.values())
    service = objects["Service"]["spec"]
    selected = [pod for pod in pods(objects) if service["selector"].items() <= pod["metadata"]["labels"].items()]
    assert selected == pods(objects)[:1]
    assert service["ports"][0]["targetPort"] == container(objects)["ports"][0]["name"]
    for pod in pods(objects):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        assert {mount["name"] for mount in pod["spec"]["containers"][0]["volumeMounts"]} <= volumes.keys()
        assert volumes["cache"].get("persistentVolumeClaim", {}).get("claimName") == names.get("PersistentVolumeClaim")
        assert "guard" not in volumes or volumes["guard"]["configMap"]["name"] == names["ConfigMap"]


@pytest.mark.parametrize("variant", ["plain", "group"])
@pytest.mark.parametrize("damage", [{"startUpProbe": {}}, {"args": [1]}, {"ports": [{"name": "http"}]}])
def test_the_validation_can_fail(variant, damage):
    objects = copy.deepcopy(export(*VARIANTS[variant]))
    container(objects, -1).update(damage)
    with pytest.raises(ValidationError):
        check_schemas(objects)


def test_a_deployment_runs_the_plans_server_on_the_device_plugins_gpus():
    words = ["--gpus", "4,5", "--tp", 2]
    plan, objects = done(serve("plan", *HARDWARE, *words)), export(*words)
    assert list(objects) == ["PersistentVolumeClaim", "Deployment", "Service"]
    vllm = container(objects)
    assert (vllm["image"], vllm["args"]) == (plan["image"], ["serve", plan["model_id"], *plan["vllm_args"]])
    assert vllm["resources"]["limits"] == {"amd.com/gpu": 2}
    assert {"name": "shm", "mountPath": "/dev/shm"} in vllm["volumeMounts"]
    # The plugin hides the other GPUs, and the pod's cache starts empty.
    assert {one["name"] for one in vllm["env"]} == plan["env"].keys() - {"HF_HUB_OFFLINE"} | {
        "HF_TOKEN",
        "TRITON_CACHE_DIR",
    }


def test_the_users_own_offline_variable_stays():
    assert {"name": "HF_HUB_OFFLINE", "value": "1"} in container(export("--env", "HF_HUB_OFFLINE=1"))["env"]


def test_a_larger_model_gets_more_time_and_more_disk(hub):
    def allowed(gib):
        hub.add_model(f"Acme/Chat-{gib}", scripted.checkpoint_files(gib << 30))
        objects = export(f"Acme/Chat-{gib}", where=["--gpu", "mi300x"])
        probe, claim = container(objects)["startupProbe"], objects["PersistentVolumeClaim"]["spec"]
        assert int(claim["resources"]["requests"]["storage"].removesuffix("Gi")) > gib
        seconds = probe["periodSeconds"] * probe["failureThreshold"]
        assert objects["Deployment"]["spec"]["progressDeadlineSeconds"] > seconds
        return seconds

    assert allowed(140) > allowed(1) + 3600


def test_secrets_are_references(monkeypatch):
    for name in ("HF_TOKEN", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "s3cr3t")
    objects = export("--expose")
    references = [one["valueFrom"]["secretKeyRef"] for one in container(objects)["env"] if "valueFrom" in one]
    assert {one["key"]: one["optional"] for one in references} == {"HF_TOKEN": True, "VLLM_API_KEY": False}
    assert "s3cr3t" not in str(objects) and "class RequireKey" in objects["ConfigMap"]["data"]["instinct_guard.py"]


def test_a_group_is_a_leader_worker_set():
    objects = export("--nodes", 3, "--gpu-count", 2)
    group = objects["LeaderWorkerSet"]
    template = group["spec"]["leaderWorkerTemplate"]
    assert group["apiVersion"] == "leaderworkerset.x-k8s.io/v1"
    assert template.keys() == {"size", "restartPolicy", "leaderTemplate", "workerTemplate"}
    assert (template["size"], template["restartPolicy"]) == (3, "RecreateGroupOnPodRestart")
    assert objects["Service"]["metadata"]["name"] != group["metadata"]["name"]
    injected = {"LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": "2"}
    leader, worker = (expanded(" ".join(container(objects, rank)["args"]), injected) for rank in (0, 1))
    assert leader.endswith("--nnodes 3 --master-addr leader --node-rank 0")
    assert worker.endswith("--nnodes 3 --master-addr leader --node-rank 2 --headless")
    assert "startupProbe" not in container(objects, 1)


def test_text_arrives_as_typed():
    variables = [f"--env=V{at}={text}" for at, text in enumerate(AWKWARD)]
    vllm = container(export(*variables, "--", "--allowed-origins", *AWKWARD))
    known = {"HOME": "expanded"}
    assert [expanded(one["value"], known) for one in vllm["env"] if re.match(r"V\d", one["name"])] == AWKWARD
    at = vllm["args"].index("--allowed-origins") + 1
    assert [expanded(word, known) for word in vllm["args"][at : at + len(AWKWARD)]] == AWKWARD


def test_long_names_that_differ_at_the_end_stay_apart():
    first, second = (export("--name", f"{'x' * 60}-{end}")["Deployment"]["metadata"]["name"] for end in ("fp8", "bf16"))
    assert first != second


def test_the_users_folders_are_mounted_from_the_node(tmp_path):
    folder = str(scripted.write_checkpoint(tmp_path / "model"))
    objects = export(folder, "--hf-cache", "/mnt/hub")
    check_schemas(objects)
    assert [v["hostPath"]["path"] for v in pods(objects)[0]["spec"]["volumes"] if "hostPath" in v] == [
        "/mnt/hub",
        folder,
    ]
    assert "full path" in refused(
        serve("export", "kubernetes", *HARDWARE, "--out", "-", "--hf-cache", "~/hub"), "usage"
    )

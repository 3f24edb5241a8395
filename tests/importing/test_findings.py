"""What is reported, and what the stack file keeps."""

import pytest

from importing.support import DOCKER, IMAGE, entry, findings, imported

SOUND = f"{DOCKER} -p 127.0.0.1:8000:8000"
OLD = "vllm/vllm-openai-rocm:v0.28.0"


def test_a_sound_command_has_no_finding():
    rights = "--cap-add SYS_PTRACE --security-opt seccomp=unconfined --group-add video"
    assert findings(f"{SOUND} {rights} -e HF_TOKEN -e VLLM_ROCM_USE_AITER=1 {IMAGE} a/b --host 0.0.0.0 -tp 2") == {}
    assert findings("vllm serve a/b --host localhost") == findings("VLLM_API_KEY=$KEY vllm serve a/b") == {}


@pytest.mark.parametrize(
    ("line", "what", "why"),
    [
        ("vllm serve a/b", "--api-key", "open beyond loopback"),
        (f"{DOCKER} -p 80:8000 {IMAGE} a/b", "--api-key", "open beyond loopback"),
        (f"{SOUND} {IMAGE} a/b --api-key $KEY", "--api-key", "process list"),
        (f"{SOUND} {IMAGE} a/b --swap_space 4", "--swap-space", "no longer has"),
        (f"{SOUND} vllm/vllm-openai-rocm:v0.14.0 a/b --swap-space 4", "--swap-space", "once the image is updated"),
        (f"{SOUND} -e VLLM_USE_V1=1 {IMAGE} a/b", "VLLM_USE_V1", "no effect"),
        ("VLLM_ROCM_USE_AITTER=1 vllm serve a/b", "VLLM_ROCM_USE_AITTER", "Did you mean VLLM_ROCM_USE_AITER?"),
        ("VLLM_ROCM_USE_AITER=1\nvllm serve a/b", "VLLM_ROCM_USE_AITER", "not exported"),
        ("vllm serve a/b\n  --enforce-eager", "--enforce-eager", "a backslash is missing"),
        ("vllm serve a/b --seed 1 --seed 2", "--seed", "more than once"),
        ('vllm serve a/b --hf-overrides {"a":1}', "--hf-overrides", "not a JSON object"),
        ("vllm serve a/b --allowed-local-media-path /", "--allowed-local-media-path", "read files"),
        (f"{SOUND} --privileged {IMAGE} a/b", "--privileged", "more power"),
        (f"{SOUND} --gpus all vllm/vllm-openai:latest a/b", "image", "NVIDIA"),
        (f"{SOUND} {IMAGE} a/b --host 127.0.0.1", "--host", "does not reach it"),
        (f"{SOUND} {IMAGE} a/b --port 9000", "--port", "not seen to be published"),
        (f"docker run {IMAGE} a/b", "--device", "finds no GPU"),
        (f"docker run --device /dev/kfd {IMAGE} a/b -tp 2", "--ipc", "shared memory"),
        (f"{SOUND} --cpuset-cpus 0-7 {IMAGE} a/b", "--cpuset-cpus", "left out"),
        (f"{SOUND} -v models:/m {IMAGE} /m/x", "model", "named volume"),
        (f"{SOUND} -v /run/docker.sock:/s {IMAGE} a/b", "/run/docker.sock", "left out"),
        ("HIP_VISIBLE_DEVICES=0 vllm serve a/b -tp 2", "HIP_VISIBLE_DEVICES", "1 of the 2"),
        ("vllm serve a/b --config elsewhere.yaml", "--config", "not beside the input"),
        (f"{SOUND} -e PYTORCH_HIP_ALLOC_CONF=expandable_segments:True {OLD} a/b -tp 2", "known_fault", "https://"),
    ],
)
def test_a_fault_is_found(line, what, why):
    assert why in findings(line)[what]


def test_the_containers_paths_become_the_hosts(tmp_path):
    mounts = "-v /srv/m:/m:ro -v $PWD/t:/t -v /srv/hf:/root/.cache/huggingface -v /srv/out:/out"
    flags = """--chat-template /t/a.jinja --lora-modules x=/m/x --speculative-config '{"model": "/m/small"}'"""
    assert entry(f"{SOUND} --restart always {mounts} {IMAGE} /m/big {flags} -pp 2 --max-model-len 4096", tmp_path) == {
        "model": "/srv/m/big",
        "image": IMAGE,
        "tp": 1,
        "pp": 2,
        "max_model_len": 4096,
        "port": 8000,
        "restart": "always",
        "hf_cache": "/srv/hf/hub",
        "lora": {"x": "/srv/m/x"},
        "mount": ["/srv/out:/out:rw"],
        "args": [
            *("--chat-template", f"{tmp_path}/t/a.jinja", "--speculative-config", '{"model":"/srv/m/small"}'),
            *("--served-model-name", "/m/big"),
        ],
    }


@pytest.mark.parametrize(
    ("line", "expose"),
    [
        ("vllm serve a/b", True),
        ("vllm serve a/b --host 10.0.0.5", "10.0.0.5"),
        ("vllm serve a/b --host ::1", None),
        ("vllm serve a/b --host $(hostname)", None),
        ("vllm serve a/b --uds /tmp/$RANDOM.sock", None),
        ("vllm serve a/b --ssl-keyfile k --ssl-certfile c", None),
        (f"{SOUND} {IMAGE} a/b", None),
        (f"{DOCKER} {IMAGE} a/b", None),
    ],
)
def test_the_stack_is_never_more_open_than_the_original(line, expose):
    assert entry(line).get("expose") == expose


def test_an_embedder_gets_its_task_and_two_servers_do_not_clash():
    stack = imported("export HIP_VISIBLE_DEVICES=3\nvllm serve a/chat &\nvllm serve a/e --task embed").stack
    assert stack["services"] == {
        "chat": {"model": "a/chat", "tp": 1, "gpus": [3], "port": 8000, "expose": True},
        "e": {"model": "a/e", "task": "embed", "tp": 1, "expose": True},
    }

"""The stack file that `import` writes is one that `apply` takes."""

import pytest

from importing.support import DOCKER, IMAGE, findings, imported
from instinct_serve import Request
from instinct_serve.formats.stack import read_stack
from instinct_serve.planning.request import checked
from rig import scripted
from rig.rootfs import inside
from serving.support import MODEL, User, inspected, variables


@pytest.fixture
def read_back(tmp_path):
    def read(text):
        (file := tmp_path / "stack.yaml").write_text(imported(text).stack_text)
        return [service.request for service in read_stack(file).services]

    return read


def test_every_key_comes_back(read_back):
    mounts = "-v /srv/hf:/root/.cache/huggingface -v /srv/m:/m -v /srv/out:/out"
    options = f"--name llm --restart no -p 10.0.0.5:81:8000 {mounts} -e HIP_VISIBLE_DEVICES=4,5 -e A=no -e VLLM_API_KEY"
    flags = "-pp 2 --max-model-len 4096 --lora-modules x=/m/x --seed 010"
    request = Request(
        "a/b", name="llm-llm", image=IMAGE, tp=1, pp=2, gpus=[4, 5], max_model_len="4096", port=81,
        expose="10.0.0.5", restart="no", hf_cache="/srv/hf/hub", lora={"x": "/srv/m/x"}, mount=["/srv/out:/out:rw"],
        env={"A": "no", "VLLM_API_KEY": None}, vllm_args=["--seed", "010"],
    )  # fmt: skip
    assert read_back(f"{DOCKER} {options} {IMAGE} a/b {flags}") == [checked(request)]


def test_a_batch_script_stays_a_job(read_back):
    script = """#!/bin/bash
#SBATCH -p gpu -A lab --qos=high
#SBATCH --time=1-00:00:00  # a day
#SBATCH --gpus-per-node=4
##SBATCH --exclusive
module load apptainer/1.4
export ROCR_VISIBLE_DEVICES=0,1
srun -p other apptainer exec --rocm /images/vllm.sif vllm serve a/b -tp 2
"""
    request = Request(
        "a/b", name="b-b", image="/images/vllm.sif", tp=2, port=8000, runtime="slurm", partition="gpu", account="lab",
        time="1-00:00:00", sbatch=["--qos=high"], module=["apptainer/1.4"],
    )  # fmt: skip
    assert read_back(script) == [checked(request)]
    assert "--gpus-per-node" in findings(script)["#SBATCH"]
    (request,) = read_back(line := "sbatch -p gpu -A $LAB --wrap 'vllm serve a/b --host localhost'")
    assert (request.runtime, request.partition, request.account) == ("slurm", "gpu", None)
    assert {"#SBATCH", "runtime", "expose"} == findings(line).keys()


@pytest.mark.parametrize(
    ("engine", "runtime", "sudo"), [("docker", None, False), ("sudo docker", None, True), ("podman", "podman", False)]
)
def test_the_engine_carries_over(read_back, engine, runtime, sudo):
    (request,) = read_back(f"sudo true; {engine} run {IMAGE} a/b")
    assert (request.runtime, request.sudo) == (runtime, sudo)


@pytest.mark.parametrize("text", ["no", "null", "1e3", "a: b # c", '{"a": [1]}', " two\nlines ", "é 皆", "*a", "a\\"])
def test_text_stays_text(read_back, text):
    (request,) = read_back(f"A='{text}' vllm serve a/b --response-role '{text}'")
    assert (request.env, request.vllm_args) == ({"A": text}, ("--response-role", text))


def test_no_name_clashes_and_what_apply_would_refuse_is_a_finding(read_back):
    names = [
        request.name for request in read_back("vllm serve a/gateway &\nvllm serve b/Gateway &\nvllm serve /c/Café")
    ]
    assert [name.removeprefix("vllm-gateway-") for name in names] == ["vllm-gateway", "vllm-gateway-2", "cafe"]
    assert "variables are not expanded" in findings("A='$B' vllm serve a/b")["stack"]


def test_an_imported_command_is_served(gpu_host):
    user, template = User(gpu_host).with_cached_model(), inside(gpu_host.home(), "job/templates/chat.jinja")
    template.write_text("{{ messages }}")
    options = f"--name old -p 8123:8000 -v $PWD/templates:/t -e A=b {scripted.IMAGE}"
    (script := template.parent.with_name("serve.sh")).write_text(
        f"{DOCKER} {options} vllm serve {MODEL} -tp 2 --chat-template /t/chat.jinja"
    )
    file = user.run("import", script, "--offline", "--out", script.with_name("stack.yaml"))["file"]
    (served,) = user.run("apply", file, "--yes")["services"]
    assert [served[key] for key in ("state", "port", "tensor_parallel_size")] == ["ready", 8123, 2]
    assert served["api_key"] and variables(gpu_host, served["name"])["A"] == "b"
    assert str(template) in inspected(gpu_host, served["name"])["Config"]["Cmd"]

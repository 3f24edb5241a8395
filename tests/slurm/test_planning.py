"""From what a login node says to the job that is asked for, and from Slurm's words to a cause."""

import json
import subprocess
from dataclasses import replace

import pytest

from instinct_serve import Client, Refusal, Request
from instinct_serve.formats.saved_plans import read_plan
from instinct_serve.hosts.facts import Host
from instinct_serve.hosts.partitions import minutes_of, node_kinds
from instinct_serve.planning.batch import sbatch_options
from instinct_serve.planning.batch_sizing import draft_job
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.runtimes.slurm.endings import ending, rejection, why_waiting
from instinct_serve.runtimes.slurm.looks import observation_of
from instinct_serve.versions import image_version
from rig import cli, scripted

CPUS = "small*|up|3-00:00:00|500|256|229376|(null)|(null)"
MI250 = "small-g|up|3-00:00:00|200|128|491520|gpu:mi250:8(S:0-3)|amd"
DEVELOP = "dev-g|up|3:00:00|48|128|491520|gpu:mi250:8|amd"
MIXED = ("all*|up|infinite|4|96|1000000|gpu:h100:8|(null)", "all*|up|infinite|2|96|2000000|gpu:amd_instinct_mi300x:8|x")


def job(*rows, needs=1, **flags):
    """For a model that needs this many GPUs."""

    def draft(request, pool):
        if needs > pool.free * pool.nodes:
            raise Refusal("does_not_fit", "Too large.", "")
        nodes = (Node(tuple(range(needs // pool.nodes))),) * pool.nodes
        return Plan(ServerSpec("a/b", "image"), Placement("name", pool.hardware, nodes))

    login = Host("login", "me", "/home/me", node_kinds=tuple(node_kinds(rows)))
    return draft_job(Request(runtime="slurm", **flags), login, draft).nodes[0].batch


def refusal(*rows, **flags):
    with pytest.raises(Refusal) as refused:
        job(*rows, **flags)
    return refused.value


def test_a_job_asks_for_its_share_of_the_only_partition_with_instinct_gpus():
    assert job(CPUS, MI250, needs=2, account="p1").sbatch_options == [
        *("--partition=small-g", "--account=p1", "--time=04:00:00", "--nodes=1", "--ntasks-per-node=1"),
        *("--gpus-per-node=2", "--cpus-per-task=16", "--mem=105G", "--no-requeue"),
    ]
    assert job(DEVELOP).minutes == 180
    assert (job(MI250, needs=16).nodes, job(MI250, needs=16, time="90m").gpu_hours) == (2, 24)
    assert "--gpus-per-node=amd_instinct_mi300x:1" in job(*MIXED).sbatch_options
    assert job("apu*|up|1:00:00|9|192|524288|gpu:4|mi300a,ib", needs=4).memory_gb == 448
    assert job("old*|up|1:00:00|9|8|1|gpu:mi210:2|(null)").memory_gb == 0
    own = job(MI250, sbatch=("--mem-per-gpu=9G", "--cpus-per-gpu=7"))
    assert (own.cpus, own.memory_gb, own.sbatch_options[-1]) == (0, 0, "--cpus-per-gpu=7")


def test_what_slurm_does_not_say_is_asked_for_and_never_guessed():
    assert "small-g (MI250), dev-g (MI250)" in refusal(CPUS, MI250, DEVELOP).fix
    for silent in ("batch*|up|2:00:00|9|128|500000|gpu:8|(null)", "mi300x*|up|2:00:00|9|128|500000|gpu:a100:8|(null)"):
        assert "--gpu NAME" in refusal(silent).fix
    uncounted = "batch*|up|2:00:00|9|128|500000|(null)|(null)"
    assert "how many" in refusal(uncounted, gpu="mi250x").message
    assert job(uncounted, gpu="mi250x", gpu_count=8, needs=8).product == "MI250X"
    assert job(MI250, gpu="mi250x").gpus == 1
    assert refusal(MI250, gpu="mi300x").code == "unsupported_hardware"
    assert refusal(*MIXED, nodes=3).code == "not_enough_gpus"


@pytest.mark.parametrize("flags", [{"gpus": (0,)}, {"memory": 20}, {"expose": "10.0.0.1"}, {"restart": "always"}])
def test_what_slurm_cannot_do_is_refused(flags):
    assert f"--{next(iter(flags))}" in (refused := refusal(MI250, **flags)).message + refused.fix


def test_times_are_read_as_slurm_reads_them():
    times = {
        "90": 90,
        "1:30": 2,
        "4:00:00": 240,
        "1-12": 2160,
        "1-0:30": 1470,
        "2-00:00:01": 2881,
        "1.5h": 90,
        " 2D": 2880,
    }
    assert {text: minutes_of(text) for text in times} == times
    assert [minutes_of(text) for text in ("infinite", "", "-5", "1:2:3:4", "4 o'clock")] == [None] * 5


def test_sbatch_options_get_one_spelling_and_cannot_undo_the_tools_own():
    typed = ["--qos high", "-C mi250", "exclusive", "--comment=a b; $(id)", "-xnode7"]
    assert sbatch_options(typed) == (
        "--qos=high",
        "--constraint=mi250",
        "--exclusive",
        "--comment=a b; $(id)",
        "--exclude=node7",
    )
    for wrong in ("--wrap=id", "--out=x", "-N2", "--export=ALL", "--qos=a\nid", "--qos=a --mem=1", "-Z", ""):
        with pytest.raises(Refusal, match="sbatch"):
            sbatch_options([wrong])


def test_only_a_files_name_tells_its_version():
    names = ("/a/vllm-0.32.0.sif", "/a/vllm-openai-rocm_v0.31.1.sif", "/v0.9.0/rocm-6.2.4-python-3.12.sif")
    assert [image_version(name) for name in names] == [(0, 32, 0), (0, 31, 1), None]


def test_slurms_words_become_causes():
    said = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
    assert [ending("7", state, [said]).cause for state in ("COMPLETING", "GONE", "TIMEOUT")] == ["time_limit"] * 3
    assert [ending("7", state, []) for state in ("RUNNING", "COMPLETING", "COMPLETED")] == [None] * 3
    assert "user with id 0" in ending("7", "CANCELLED by 0", []).message
    assert "--mem" in ending("7", "OUT_OF_MEMORY", []).fix
    assert (
        "--account" in rejection(["allocation failure: Invalid account or account/partition combination specified"]).fix
    )
    assert "will not start" in why_waiting("QOSMaxWallDurationPerJobLimit") and why_waiting("Novel") == "Novel"


def test_a_step_that_was_killed_for_memory_says_so_while_its_job_runs():
    sections = {"files": "exit place", "now": "100", "job_id": "7", "state": "90|RUNNING|None|10:00|1", "exit": "137"}
    sections |= {"place": "n1 10.0.0.1 20000 50", "allocation": "began"}
    assert observation_of(sections, "try").ending is None
    sections["job"] = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
    seen = observation_of(sections, "try")
    assert (seen.ending.cause, seen.over, seen.allocation.time_left_s) == ("host_oom_killed", True, 590)


@pytest.fixture
def off_site(tmp_path, monkeypatch):
    """A request for a cluster that is not at hand, of a model of 130 GiB."""
    monkeypatch.setattr("shutil.which", lambda name: None)
    folder = scripted.write_checkpoint(tmp_path / "model", scripted.checkpoint_files(130 << 30))
    return Request(str(folder), gpu="mi250x", gpu_count=8, offline=True, image="vllm/vllm-openai-rocm:v0.33.0")


def test_an_mi250x_plan_counts_halves_of_cards_and_has_neither_aiter_nor_fp8(off_site, tmp_path):
    with Client() as client:
        export = client.export(replace(off_site, account="p1", sbatch=["--comment=a b #c"]), "slurm")
        plan = export.plan.to_dict()
        assert (plan["gfx_version"], plan["vram_gb"], plan["tensor_parallel_size"]) == ("gfx90a", 63.98, 4)
        assert plan["env"].get("VLLM_ROCM_USE_AITER", "0") == "0"
        for line in ("--gpus-per-node=4", "--cpus-per-task=28", "--account=p1", '--comment="a b #c"'):
            assert f"\n#SBATCH {line}\n" in export.text
        assert (
            "--rocm" not in export.text and subprocess.run(["bash", "-n"], input=export.text, text=True).returncode == 0
        )

        fp8 = scripted.checkpoint_files(quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
        with pytest.raises(Refusal) as refused:
            client.export(replace(off_site, model=str(scripted.write_checkpoint(tmp_path / "fp8", fp8))), "slurm")
        assert refused.value.code == "unsupported_precision"


def test_a_saved_plan_keeps_its_job_and_cannot_lose_its_key(off_site, tmp_path):
    with Client() as client:
        plan = client.plan(replace(off_site, runtime="slurm", nodes=2, module=["a/1 b"], time="1-0"))
    saved, file = plan.to_dict(), tmp_path / "plan.json"
    file.write_text(json.dumps(saved))
    assert (read_plan(file).nodes[0].batch, read_plan(file).digest) == (plan.nodes[0].batch, plan.digest)
    assert plan.spec.env and "user" not in (
        read_plan(file).spec.env_origins[name] for name in plan.spec.env if name != "HF_ENDPOINT"
    )
    for edit in ({"expose": None}, {"slurm": saved["slurm"] | {"options": ["--wrap=id"]}}, {"runtime": "docker"}):
        file.write_text(json.dumps(saved | edit))
        with pytest.raises(Refusal, match="not a usable plan"):
            read_plan(file)


@pytest.mark.parametrize("flags", [["--partition", "gpu"], ["--image", "/images/vllm.sif"], ["--gpu", "mi300x"]])
def test_slurms_flags_are_not_ignored_without_it(flags):
    reply = cli.run_script("serve", "up", "--offline", *flags)
    assert reply.code == 2 and "--runtime slurm" in reply.json["error"]["message"]

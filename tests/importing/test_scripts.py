"""Shell scripts: read as Bash would run them, or refused by name."""

import json
import subprocess
import sys

import pytest

from importing.support import DOCKER, IMAGE, findings, imported, refusal, service
from instinct_serve.arguments import parse_arguments, render
from rig.rootfs import write_program

RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
with open(os.environ["RECORD"], "w") as file:
    json.dump([sys.argv[2:], {{name: value for name, value in os.environ.items() if name.startswith("MY_")}}], file)
"""
SCRIPTS = {
    "quotes": r"""vllm serve "a/"'b' --x 'it'\''s $HOME' --y "say \"hi\" \$1 \n" --z a\ b $'c\td' "" """,
    "splitting": 'M=a/b; F="--x 1   --y 2"; E=; vllm serve $M $F $E --z "a $F"',
    "defaults": ': "${M:=a/b}"; E=; vllm serve $M --x "${E:-1}" "${E-2}" ${M:+--y 3} ${NONE:+--z}',
    "edits": "M=org/Big-7B; vllm serve $M --x ${M##*/} ${M%-*} ${M/7/9} ${M,,} ${#M} ${M:4:3} $((2 * (3 + 4) / 3))",
    "arrays": 'A=(a/b --x "1 2"); A+=(--y); B=(); vllm serve "${A[@]}" "${B[@]}" "${A[2]}" ${#A[@]}',
    "exports": "MY_A=1; export MY_B=2 MY_C=3; unset MY_C; set -a; MY_D=4; set +a; MY_E=$MY_A env MY_F=6 vllm serve a/b",
    "subshells": "export MY_A=1; (export MY_A=2); echo | export MY_B=2; X=$(MY_A=3; echo y); vllm serve a/b --x $X",
    "function": 'N=1; go() { local N=$1; shift; F="--x $N $*"; }; go 2 3 4; vllm serve a/b $F --y $N',
    "if": 'N=4; if [ $N -gt 4 ]; then F=1; elif [[ $N == [3-5] && -z "$U" ]]; then F=2; fi; vllm serve a/b --x $F',
    "case": "G=mi355x; case $G in mi300*|mi325*) M=a/b;; mi35?x) M=c/d;; *) exit 1;; esac; vllm serve $M",
    "loop": "F=; for n in {1..4}; do [ $n = 2 ] && continue; F=$F$n; [ $n = 3 ] && break; done; vllm serve a/$F",
    "nested": """export MY_A=1; N=2; bash -c "MY_B=\\$MY_A exec vllm serve a/b --x '{\\"n\\": $N}'" """,
    "document": "N=2\nbash <<END\nM=a/b\nvllm serve \\$M --x $N\nEND",
    "eval": """C="vllm serve a/b"; C="$C --x '1 2'"; eval "$C" """,
    "redirects": ": >in; nohup vllm serve a/b --x '<think>' \"<a b>\" <in 2>err 1>out &\nwait",
    "comment": "vllm serve a/b --x 1 \\\n  # --y 2 \\\n  --z 3",
    "blank line": "MY_A=1 \\\n\nvllm serve a/b",
    "after the end": "exec vllm serve a/b\nvllm serve c/d",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_vllm_gets_what_bash_would_give_it(script, tmp_path):
    write_program(tmp_path / "vllm", RECORDER)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "RECORD": str(tmp_path / "record")}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True)
    (model, *words), variables = json.loads((tmp_path / "record").read_text())
    read = service(script)
    assert (read["model"], read["vllm_args"], read["env"]) == (model, render(parse_arguments(words, "")), variables)


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve a/b -tp 2 --port 9000 --enforce-eager",
        "vllm serve --port 9000 a/b --tensor_parallel_size=2 --enforce_eager",
        "vllm serve --tensor-parallel 2 --enforce-eager a/b --port=9000",
        "python3 -u -m vllm.entrypoints.openai.api_server --model a/b -tp 2 --port 9000 --enforce-eager",
        "sudo -E nice -n 5 uv run vllm serve a/b -tp 1 -tp 2 --port 9000 --enforce-eager 2>&1 | tee log",
        f"{DOCKER} -itp9000:8000 {IMAGE} --model a/b -tp 2 --enforce-eager",
        f"{DOCKER} -p [::]:8999-9000:7000-7001/tcp {IMAGE} a/b -tp 2 --enforce-eager --port 7001",
        "podman run --net=host --entrypoint= mine:1 vllm serve a/b -tp 2 --port 9000 --enforce-eager",
        f"{DOCKER} -d --name box -p 9000:8000 mine sleep inf\ndocker exec box vllm serve a/b -tp 2 --enforce-eager",
        f"{DOCKER} -it -p 9000:8000 mine bash\nvllm serve a/b -tp 2 --enforce-eager",
        "srun -N1 --container-image=mine:1 vllm serve a/b -tp 2 --port 9000 --enforce-eager",
        "#SBATCH --gres=gpu:mi300x:2 # two\nvllm serve a/b -tp $SLURM_GPUS_ON_NODE --port 9000 --enforce-eager",
        "echo 'port: 9000\ntensor-parallel-size: 4\nenforce-eager: true' >c.yaml; vllm serve a/b --config c.yaml -tp 2",
    ],
)
def test_each_way_to_start_one_server_reads_the_same(line):
    read = service(line)
    assert [read[key] for key in ("model", "tp", "port", "vllm_args")] == ["a/b", 2, 9000, ["--enforce-eager"]]


def test_only_what_is_passed_in_reaches_a_container(tmp_path):
    (tmp_path / "vars").write_text('# ours\nA="kept quotes"\nB=file\n')
    script = f"export C=3 VLLM_ROCM_USE_AITER=1\n{DOCKER} -e B=flag --env-file vars -e C -e D {IMAGE} a/b"
    assert service(script, tmp_path)["env"] == {"A": '"kept quotes"', "B": "flag", "C": "3", "D": None}
    assert "not passed into the container" in findings(script, tmp_path)["VLLM_ROCM_USE_AITER"]


def test_apptainer_inherits_variables_and_binds():
    script = "export A=1 APPTAINERENV_B=2 APPTAINER_BIND=/x\nsrun apptainer exec {} -B /y:/z,/w i.sif vllm serve a/b"
    read = service(script.format("--rocm"))
    assert (read["env"], read["mounts"], read["port"]) == ({"A": "1", "B": "2"}, ["/x", "/y", "/w"], 8000)
    assert service(script.format("--cleanenv"))["env"] == {"B": "2"}


def test_files_are_read_only_in_and_below_the_inputs_folder(tmp_path):
    (tmp_path / "job").mkdir()
    for folder in (tmp_path, tmp_path / "job"):
        (folder / "vars.sh").write_text("M=a/b\n")
    assert service('source "$(dirname "$0")/vars.sh"; vllm serve $M', tmp_path / "job")["model"] == "a/b"
    for path in ("../vars.sh", tmp_path / "vars.sh"):
        assert "$M" in refusal(f"source {path}; vllm serve $M", tmp_path / "job")


def test_nothing_is_run_and_our_own_variables_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("M", "from/outside")
    script = "touch @/a; X=$(touch @/b); echo >@/c; cat <(touch @/d); vllm serve $M".replace("@", str(tmp_path))
    assert "$M, which is not set" in refusal(script, tmp_path)
    assert (service(script, tmp_path, M="a/b")["model"], list(tmp_path.iterdir())) == ("a/b", [])


def test_a_loop_gives_a_service_for_each_round():
    stack = imported("for n in 0 1; do HIP_VISIBLE_DEVICES=$n vllm serve a/b --port $((8000 + n)) & done").stack
    placed = {name: (one["gpus"], one["port"]) for name, one in stack["services"].items()}
    assert placed == {"b": ([0], 8000), "b-2": ([1], 8001)}


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("vllm serve $MODEL", "$MODEL"),
        ("vllm serve $1", "argument $1"),
        ("vllm serve a/b -tp $(nproc)", "output of nproc"),
        ("vllm serve a/b --port `shuf -n1 ports`", "output of shuf"),
        ("vllm serve a/b $EXTRA", "$EXTRA"),
        ("vllm serve /scratch/$USER/m", "$USER"),
        ("vllm serve /models/*/", "pattern"),
        ("vllm serve <model> --port 8000", "<placeholder>"),
        (f"{DOCKER} $IMG vllm serve a/b", "$IMG"),
        (f"{DOCKER} -p $PORT:8000 {IMAGE} a/b", "$PORT"),
        ("#SBATCH --exclusive --gres=gpu:2\nvllm serve a/b -tp $SLURM_GPUS_ON_NODE", "$SLURM_GPUS_ON_NODE"),
        ("N=1; [ -d /big ] && N=8; vllm serve a/b -tp $N", "$N"),
        ("if [ -d /big ]; then vllm serve a/b; else vllm serve c/d; fi", "Which server starts"),
        ("vllm serve --served-model-name x a/b", "names no model"),
        ("vllm serve a/b --port 70000", "--port"),
        ("vllm serve a/b --dtype half \u2013port 1", "typographic"),
        ("true\nvllm serve a/b --x 'open", "Line 2"),
        (f"{DOCKER} \\\n  # -e A=1 \\\n  {IMAGE} a/b", "names no image"),
        ("bash <<END\nvllm serve a/b", "here-document is not closed"),
        ("ssh box 'vllm serve a/b'", "ssh"),
        ("./start.sh", "start.sh"),
        ("", "No vLLM server"),
        ("apiVersion: v1\nkind: Pod", "Kubernetes"),
        ("[Service]\nExecStart=/usr/bin/vllm serve a/b", "systemd"),
        ("FROM rocm/vllm\nCMD vllm serve a/b", "Dockerfile"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(script, named):
    assert named in refusal(script)


def test_an_unknown_that_the_stack_does_not_need_is_only_reported():
    script = "export HF_TOKEN=<my token>\nexport NCCL_X=$(date)\nvllm serve a/b --host $(hostname) --master-addr $HEAD"
    assert service(script)["env"] == {"HF_TOKEN": None, "NCCL_X": None}
    found = findings(script)
    assert "output of hostname" in found["--host"] and "may be open" in found["--api-key"]
    assert {"NCCL_X", "--master-addr"} <= found.keys()


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("#" * 200_000, "128 KiB"),
        ("f() { f; }; f", "nests too deeply"),
        ("( " * 1000 + "true" + " )" * 1000, "nests too deeply"),
        ("A=x; for n in {1..60}; do A=$A$A; done", "too many steps"),
        ("for a in {1..99}; do for b in {1..99}; do for c in {1..99}; do :; done; done; done", "too many steps"),
        ("for n in {1..40}; do vllm serve a/b --port $n; done", "32 servers"),
        ("\0\1\2\3\4\5\6\7", "not text"),
    ],
    ids=range(7),
)
def test_limits(script, limit):
    assert limit in refusal(script)

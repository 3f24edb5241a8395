"""Compose files, judged by Compose itself."""

import json
import subprocess

import pytest

from importing.support import IMAGE, findings, imported, refusal, service

FILE = f"""
name: team
x-vllm: &vllm
  image: {IMAGE}
  devices: [/dev/kfd, /dev/dri]
  environment: &env
    VLLM_ROCM_USE_AITER: 1
services:
  chat:
    <<: *vllm
    command: >
      ${{MODEL}} --seed ${{SEED:-7}}
      --hf-overrides '{{"a": "$$b"}}'
    env_file: more.env
    ports: ["127.0.0.1:${{PORT-9000}}:8000"]
    volumes: ["/srv/a:/a:ro", {{type: bind, source: /srv/b, target: /b}}]
  embed:
    extends: chat
    command: [acme/embedder, --seed, "010"]
    environment: [MODE=$MODEL]
  proxy:
    image: nginx
"""


def test_a_service_is_what_compose_makes_of_it(tmp_path, compose_binary):
    (tmp_path / "compose.yaml").write_text(FILE)
    (tmp_path / ".env").write_text('ORG=acme\nexport MODEL="${ORG}/chat" # ours\n')
    (tmp_path / "more.env").write_text("NOTE='two words'\nVLLM_ROCM_USE_AITER=0\n")
    command = [compose_binary, "config", "--format", "json"]
    theirs = subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, check=True).stdout
    result = imported(FILE, tmp_path).to_dict()
    assert [one["service"] for one in result["services"]] == ["chat", "embed"]
    for ours in result["services"]:
        meant = json.loads(theirs.replace(b"$$", b"$"))["services"][ours["service"]]
        assert [ours["model"], *ours["vllm_args"]] == meant["command"]
        assert (ours["env"], str(ours["port"])) == (meant["environment"], meant["ports"][0]["published"])
        assert ours["mounts"] == [volume["source"] for volume in meant["volumes"]]
    assert {"proxy", "defaults", "--port"} <= {one["what"] for one in result["findings"]}
    assert imported(theirs).stack == imported(FILE, tmp_path).stack


def test_a_shell_in_the_container_sees_its_variables():
    text = """
services:
  llm:
    image: rocm/vllm:latest
    network_mode: host
    entrypoint: [bash, -c]
    environment: {TP: "4"}
    command:
      - |
        pip install extra
        exec vllm serve a/b \\
          -tp $$TP --port ${PORT:?}
"""
    read = service(text, PORT="9000")
    assert (read["model"], read["tp"], read["port"]) == ("a/b", 4, 9000)
    assert "$PORT" in refusal(text)
    assert "run before vLLM" in findings(text.replace("${PORT:?}", "1"))["pip"]


@pytest.mark.parametrize(
    ("services", "named"),
    [
        ("[a]", "no map of `services`"),
        ("{a: {image: nginx}}", "No vLLM server"),
        ("{a: {image: my-vllm}}", "does not show a vLLM server"),
        ("{a: {extends: a}}", "extends"),
        ("{a: {extends: {file: b.yaml, service: b}}}", "another file"),
        ("{vllm: {command: {a: b}}}", "command"),
        ("{vllm: {command: 'vllm serve ${A/b/c}'}}", "not one that Compose can fill in"),
        ("{a: {model: a/b}}\nformat: 1", "stack file already"),
        ("\n\ta: b", "cannot be read"),
        ("[" * 5000, "cannot be read"),
    ],
    ids=range(10),
)
def test_refusals(services, named):
    assert named in refusal(f"services: {services}")

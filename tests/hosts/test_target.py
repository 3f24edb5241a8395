import argparse
import dataclasses

import pytest

from instinct_serve.cli.options import add_host_arguments, client_for
from instinct_serve.errors import Refusal
from instinct_serve.hosts.target import Target, host_flags, normalise_host


def parsed(*argv, several=False):
    parser = argparse.ArgumentParser()
    add_host_arguments(parser, several)
    return parser.parse_args(argv)


def targets(options):
    return list(client_for(options).targets)


@pytest.mark.parametrize(
    ("typed", "host", "ssh_words"),
    [
        (" box\n", "box", ["box"]),
        ("me@box:022", "me@box:22", ["-p", "22", "me@box"]),
        ("ssh://me@box:2222/", "me@box:2222", ["-p", "2222", "me@box"]),
        ("fd00::7", "[fd00::7]", ["fd00::7"]),
        ("me@[fe80::1%eth0]:22", "me@[fe80::1%eth0]:22", ["-p", "22", "me@fe80::1%eth0"]),
        ("me@corp.example@box", "me@corp.example@box", ["me@corp.example@box"]),
    ],
)
def test_a_host_is_read_as_people_write_it(typed, host, ssh_words):
    assert normalise_host(typed, {}) == host == normalise_host(host, {})
    assert Target(host).ssh_words() == ssh_words


@pytest.mark.parametrize(
    "typed", ["", "-v", "me@-v", "-l@box", "a b", "$(id)", "a;b", "@box", "me@", "box:", "box:0", "box:65536", "a:b:c"]
)
def test_anything_else_is_refused(typed):
    with pytest.raises(Refusal) as refused:
        normalise_host(typed, {})
    assert refused.value.code == "usage"


def test_variables_fill_in_only_what_is_left_out(monkeypatch):
    assert targets(parsed()) == [Target()]
    for name, value in {"HOST": "box", "USER": "me", "PORT": "2200"}.items():
        monkeypatch.setenv(f"ROCM_SSH_{name}", value)
    assert targets(parsed()) == [Target("me@box:2200")]
    assert targets(parsed("--host", "you@other:22")) == [Target("you@other:22")]
    monkeypatch.setenv("ROCM_SSH_PORT", "ssh")
    with pytest.raises(Refusal, match="ROCM_SSH_PORT"):
        targets(parsed())


def test_targets_survive_their_flags_and_a_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = parsed(
        "--host", "a,b", "--host", "c", "--ssh-config", "my file", "--ssh-backend", "Paramiko", several=True
    )
    found = targets(options)
    assert found == [Target(name, str(tmp_path / "my file"), "paramiko") for name in "abc"]
    assert targets(parsed(*host_flags(found), several=True)) == found
    assert targets(parsed(*found[0].flags())) == [Target(**dataclasses.asdict(found[0]))]


@pytest.mark.parametrize(("hosts", "several"), [("a,b", False), ("a,a", True)])
def test_hosts_that_cannot_all_be_used_are_refused(hosts, several):
    with pytest.raises(Refusal, match=r"one host|named twice"):
        client_for(parsed("--host", hosts, several=several)).detect()

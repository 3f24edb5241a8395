"""Import a text, with no network."""

import pytest

from instinct_serve import Client, Refusal

IMAGE = "vllm/vllm-openai-rocm:v0.32.0"
DOCKER = "docker run --device /dev/kfd --device /dev/dri --ipc host"


def imported(text, folder=None, **variables):
    return Client.import_setup(text, folder, variables, offline=True)


def service(text, folder=None, **variables) -> dict:
    (one,) = imported(text, folder, **variables).to_dict()["services"]
    return one


def entry(text, folder=None) -> dict:
    (one,) = imported(text, folder).stack["services"].values()
    return one


def findings(text, folder=None) -> dict[str, str]:
    return {one["what"]: one["why"] for one in imported(text, folder).to_dict()["findings"]}


def refusal(text, folder=None) -> str:
    with pytest.raises(Refusal) as refused:
        imported(text, folder)
    assert refused.value.code == "cannot_import" and refused.value.fix
    return refused.value.message

"""Docker image references as text."""

import re

from instinct_serve.errors import Refusal

REPOSITORY = "vllm/vllm-openai-rocm"
NIGHTLY = f"{REPOSITORY}:nightly"
STABLE_TAG = re.compile(r"v\d{1,4}\.\d{1,4}\.\d{1,4}(\.\d{1,4}|\.post\d{1,4})?", re.ASCII)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?",
    re.ASCII,
)


def is_image_reference(text: str) -> bool:
    return len(text) <= 400 and _REFERENCE.fullmatch(text) is not None


def is_image_path(text: str) -> bool:
    """A .sif file or a sandbox folder, which only Apptainer runs."""
    return "\n" not in text and (text.startswith(("/", "./", "../", "~/")) or text.endswith(".sif"))


def users_reference(text: str) -> str:
    if not is_image_reference(text.strip()):
        raise Refusal(
            "usage",
            f"{text[:120]!r} is not an image reference.",
            fix=f"Give --image as REPOSITORY:TAG, such as {REPOSITORY}:latest; the repository is in lower case.",
        )
    return text.strip()


def split_reference(reference: str) -> tuple[str, str]:
    """The repository, without Docker Hub's own host, and the tag, which may be empty."""
    folder, slash, last = reference.partition("@")[0].removeprefix("docker.io/").rpartition("/")
    name, _, tag = last.partition(":")
    return folder + slash + name, tag


def is_stable_release(reference: str) -> bool:
    repository, tag = split_reference(reference)
    return repository == REPOSITORY and STABLE_TAG.fullmatch(tag) is not None


def on_mirror(reference: str, default: str) -> str:
    """`reference` as the registry of the `default` image names it, where that is a mirror of Docker Hub."""
    mirror, repository = split_reference(default)[0], split_reference(reference)[0]
    registry, _, path = mirror.partition("/")
    if not (path and re.search(r"[.:]|^localhost$", registry)):
        return reference
    reference = reference.removeprefix("docker.io/")
    if mirror.endswith(f"/{REPOSITORY}"):
        return mirror.removesuffix(REPOSITORY) + reference
    return mirror + reference.removeprefix(REPOSITORY) if repository == REPOSITORY else reference

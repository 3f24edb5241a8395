"""Which image a model gets."""

import pytest

from instinct_serve.errors import Refusal
from instinct_serve.recipes.images import choose_image
from instinct_serve.recipes.selection import select
from recipes.support import MI300X, MODEL, ROCM, STABLE, catalog_of, changed, recipe

NIGHTLY = f"{ROCM}:nightly"


def choice(document, name=MODEL, stable=STABLE, **options):
    catalog = catalog_of(document, name, stable)
    return choose_image(catalog, select(catalog, name, MI300X), MI300X, **options)


def pinned(image, **model):
    return recipe(model={"docker_image": {"amd": image}, **model})


def test_only_a_pin_for_amd_counts():
    assert choice(recipe(model={"docker_image": "vllm/vllm-openai:v0.25.0"})).image == STABLE
    kept = choice(pinned(f"{ROCM}:v0.22.1"), on_host=[STABLE])
    assert (kept.image, kept.version, kept.changes) == (f"{ROCM}:v0.22.1", (0, 22, 1), ())


@pytest.mark.parametrize("document", [None, recipe(model={"min_vllm_version": "0.11.0"})])
def test_our_own_pin_holds_with_and_without_a_recipe(document):
    assert choice(document, "zai-org/GLM-4.5").image == f"{ROCM}:v0.15.1"


def test_a_pull_command_is_mended():
    mended = choice(pinned(f"docker pull {NIGHTLY}"), allow_nightly=True)
    assert (mended.image, changed(mended)) == (NIGHTLY, {"image"})


@pytest.mark.parametrize("image", ["stranger/vllm:v1", "ghcr.io/rocm/vllm:v1", "vllm/vllm-openai:v0.30.0"])
def test_a_foreign_image_is_named_but_not_run(image):
    result = choice(pinned(image))
    assert (result.image, changed(result)) == (STABLE, {"image"})
    assert image in result.warnings[0]


@pytest.mark.parametrize("image", ["--privileged", "rocm/vllm:v1 -v /:/host", "rocm/vllm:$(id)"])
def test_no_reference_is_no_image(image):
    assert choice(pinned(image)).image == STABLE
    with pytest.raises(Refusal, match="not an image reference"):
        choice(recipe(), asked=image)


def test_the_users_image_wins_with_a_warning_if_it_is_too_old():
    result = choice(pinned(NIGHTLY, nightly_required=True), asked=f" {ROCM}:v0.19.1 ")
    assert result.image == f"{ROCM}:v0.19.1"
    assert "0.20.0" in result.warnings[0]
    assert choice(recipe(), asked="localhost:5000/team/vllm@sha256:" + "a" * 64).warnings == ()


@pytest.mark.parametrize("document", [recipe(model={"nightly_required": True}), pinned(NIGHTLY)])
def test_a_nightly_is_needed_until_a_stable_image_is_new_enough(document):
    assert choice(document).image == STABLE
    with pytest.raises(Refusal) as refused:
        choice(document, stable=f"{ROCM}:v0.19.1")
    assert refused.value.code == "needs_nightly"
    assert choice(document, stable=f"{ROCM}:v0.19.1", allow_nightly=True).image == NIGHTLY
    assert choice(document, stable=f"{ROCM}:v0.19.1", force=True).warnings


def test_the_blacklist_knows_nightly_models_without_a_cache():
    with pytest.raises(Refusal, match="nightly"):
        choice(None, "Qwen/Qwen3.8-2.4T-A95B")
    assert choice(None, "tencent/Hy3").image == STABLE


@pytest.mark.parametrize(
    ("document", "tags", "tag"),
    [
        (recipe(), ["v0.9.0", "v0.21.0", "v0.20.0", "nightly", "latest", "v0.34.0rc1"], "v0.21.0"),
        (recipe(), ["v0.19.1"], "v0.33.0"),
        (recipe(), ["v0.33.0", "v0.34.0"], "v0.33.0"),
        (recipe(hardware_overrides={"amd": {"extra_args": ["--moe-backend", "aiter"]}}), ["v0.21.0"], "v0.33.0"),
        (None, ["v0.32.0"], "v0.33.0"),
        (None, ["v0.34.0"], "v0.34.0"),
    ],
)
def test_a_suitable_image_on_the_host_saves_the_pull(document, tags, tag):
    result = choice(document, on_host=["vllm/vllm-openai:v0.32.0", *(f"{ROCM}:{one}" for one in tags)])
    assert result.image == f"{ROCM}:{tag}"
    assert changed(result) == (set() if result.image == STABLE else {"image"})


@pytest.mark.parametrize(
    ("default", "pin", "expected"),
    [
        (f"hub.test:5000/cache/{STABLE}", f"{ROCM}:v0.22.1", f"hub.test:5000/cache/{ROCM}:v0.22.1"),
        (f"hub.test/{STABLE}", "docker.io/rocm/vllm:rocm7", "hub.test/rocm/vllm:rocm7"),
        ("hub.test/vllm-rocm:v0.33.0", f"{ROCM}:v0.22.1", "hub.test/vllm-rocm:v0.22.1"),
        ("hub.test/vllm-rocm:v0.33.0", "rocm/vllm:rocm7", "rocm/vllm:rocm7"),
        ("acme/own-build:v0.33.0", f"{ROCM}:v0.22.1", f"{ROCM}:v0.22.1"),
    ],
)
def test_a_pin_comes_from_the_mirror_of_the_default_image(default, pin, expected):
    assert choice(pinned(pin), stable=default).image == expected

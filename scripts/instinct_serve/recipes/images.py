"""Choose the image: the user's, the model's pin, one that the host has, or the newest stable one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.blacklist import first_stable_release
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.gates import overrule
from instinct_serve.recipes.profiles import profile_of
from instinct_serve.recipes.references import (
    NIGHTLY,
    is_image_path,
    is_image_reference,
    is_stable_release,
    on_mirror,
    split_reference,
    users_reference,
)
from instinct_serve.recipes.resolve import DEFAULT_STRATEGY
from instinct_serve.recipes.selection import Selection
from instinct_serve.versions import Version, format_version, image_version, parse_version

# Tuning for AMD follows new releases without the recipe's minimum being raised.
_RELEASES_BEHIND_FOR_TUNED = 4


@dataclass(frozen=True)
class ImageChoice:
    image: str
    version: Version | None = None  # None where the tag states none
    changes: tuple[Change, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Needs:
    minimum: Version | None
    nightly: bool  # no stable release had the model when this was written

    def met_by(self, image: str) -> bool:
        version = image_version(image)
        return self.minimum is not None and version is not None and version >= self.minimum


def choose_image(
    catalog: Catalog,
    selection: Selection,
    hardware: Hardware,
    *,
    asked: str | None = None,
    on_host: Sequence[str] = (),
    allow_nightly: bool = False,
    force: bool = False,
) -> ImageChoice:
    needs = _needs(selection, hardware)
    pin, reasons, warnings = _pin(selection, hardware)
    pin, nightly = pin and on_mirror(pin, catalog.docker_image), on_mirror(NIGHTLY, catalog.docker_image)
    if asked is not None:
        image = asked if is_image_path(asked) else users_reference(asked)
        reasons, warnings = [f"Your --image replaces the pinned {pin}."] if pin and pin != image else [], []
        if split_reference(image)[0] == "vllm/vllm-openai":
            warnings.append(f"{image} is vLLM's CUDA build, which finds no AMD GPU.")
    elif pin and (allow_nightly or not _is_nightly(pin)):
        image = pin
    elif (
        allow_nightly
        and (needs.nightly or _too_old(catalog.docker_image, needs))
        and not needs.met_by(catalog.docker_image)
    ):
        image = nightly
    else:
        image = catalog.docker_image
        if (pin or needs.nightly) and not needs.met_by(image):
            warnings += overrule(_needs_nightly(selection.model_id, needs, image), force)
        if pin:
            reasons.append(f"A stable release stands in for the recipe's {pin}; --allow-nightly keeps that.")
        elif present := _suitable_on_host(image, on_host, _oldest_suitable(image, needs, selection, hardware)):
            reasons.append(f"The host has {present}, which suits this model, so {image} is not pulled.")
            image = present
    if needs.minimum and _too_old(image, needs):
        warnings.append(f"{image} is older than vLLM {format_version(needs.minimum)}, which this model needs.")
    if asked is None and split_reference(image)[1].startswith("nightly-"):
        warnings.append(f"Old nightly tags get deleted; if the pull fails, use --image {nightly}.")
    changes = (Change("image", " ".join(reasons)),) if reasons else ()
    return ImageChoice(image, image_version(image), changes, tuple(warnings))


def _needs(selection: Selection, hardware: Hardware) -> _Needs:
    variant = selection.on(hardware)
    listed = first_stable_release(selection.model_id) if selection.source != "recipe" else None
    minimum = listed or variant.stated("min_vllm_version") or ""
    nightly = bool(listed or variant.stated("nightly_required") or minimum in ("nightly", "main"))
    return _Needs(parse_version(minimum.lstrip(">= ")), nightly)


def _pin(selection: Selection, hardware: Hardware) -> tuple[str | None, list[str], list[str]]:
    """The pinned image if it can be used, with the reasons for a change and the warnings."""
    written = selection.on(hardware).pinned_image()
    if written is None:
        ours = profile_of(selection.recipe_id).get("docker_image")
        return ours, [f"This model's profile pins {ours}; --image overrides it."] if ours else [], []
    pin = re.sub(r"^docker\s+pull\s+", "", written)
    if not is_image_reference(pin):
        return None, ["The recipe's image is no image reference, so it is ignored."], []
    if not re.fullmatch(bundled("recipe_rules")["trusted_repositories"], split_reference(pin)[0]):
        warning = f"The recipe names {pin}, outside vLLM's and AMD's ROCm repositories. Only --image runs that."
        return None, ["The recipe's image is not from a trusted ROCm repository."], [warning]
    return pin, ["The recipe has a pull command where the image belongs."] if pin != written else [], []


def _is_nightly(image: str) -> bool:
    return "nightly" in split_reference(image)[1]


def _too_old(image: str, needs: _Needs) -> bool:
    return needs.minimum is not None and image_version(image) is not None and not needs.met_by(image)


def _needs_nightly(model_id: str, needs: _Needs, stable: str) -> Refusal:
    release = f"vLLM {format_version(needs.minimum)} or a nightly build" if needs.minimum else "a nightly build of vLLM"
    return Refusal(
        "needs_nightly",
        f"{model_id} needs {release}, and the stable image is {stable}.",
        fix="Add --allow-nightly, name an image with --image, or serve a model that the `models` command lists.",
    )


def _oldest_suitable(newest: str, needs: _Needs, selection: Selection, hardware: Hardware) -> Version:
    """Without a stated minimum, nothing says that an older release knows the model's architecture."""
    major, minor, _ = image_version(newest) or (0, 0, 0)
    if needs.minimum is None or not selection.exact:
        return major, minor, 0
    tuned = any(layer.tokens for layer in selection.on(hardware).layers(DEFAULT_STRATEGY)[1:])
    return max(needs.minimum, (major, minor - _RELEASES_BEHIND_FOR_TUNED, 0)) if tuned else needs.minimum


def _suitable_on_host(newest: str, on_host: Sequence[str], oldest: Version) -> str | None:
    if not is_stable_release(newest) or split_reference(newest) in map(split_reference, on_host):
        return None
    versions = {image: image_version(image) or (0, 0, 0) for image in on_host if is_stable_release(image)}
    suitable = [(version, image) for image, version in versions.items() if version >= oldest]
    return max(suitable)[1] if suitable else None

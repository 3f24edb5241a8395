"""Architectures and quantizations that vLLM has removed: pin the last release that had them, or refuse."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instinct_serve.arguments import Arguments, value_of
from instinct_serve.changes import Change
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.recipes.gates import overrule
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.references import REPOSITORY, split_reference
from instinct_serve.versions import Version, format_version, parse_version


@dataclass(frozen=True)
class Removal:
    what: str
    code: str
    last: Version | None  # the last release whose official image runs it; None if there never was one
    why: str
    alternative: str


def removal_of(model_id: str, architectures: Sequence[str], method: str, arguments: Arguments) -> Removal | None:
    """`method` is the checkpoint's quantization. Where the config was not read, a few names tell the architecture."""
    table = bundled("removed")
    method = value_of(arguments, "--quantization") or method
    if entry := table["quantizations"].get(method):
        last = parse_version(entry.get("last", ""))
        why = entry.get("why") or f"vLLM had it until {entry['last']}"
        return Removal(f"{method} quantization", "unsupported_quantization", last, why, table["other_quantization"])
    is_redirected = any("architectures" in " ".join(one.tokens()) for one in arguments if "--hf-overrides" in one.key)
    if is_redirected or value_of(arguments, "--model-impl") == "transformers":
        return None
    named = [name for pattern, name in table["by_name"].items() if re.search(pattern, model_id, re.IGNORECASE)]
    lasts = {name: release for release, names in table["architectures"].items() for name in names}
    names = architectures or named
    if not names or not all(name in lasts for name in names):
        return None
    why = f"vLLM had it until {lasts[names[0]]}"
    return Removal(names[0], "unsupported_architecture", parse_version(lasts[names[0]]), why, "Serve a newer model.")


def image_that_has(
    removal: Removal | None, model_id: str, image: ImageChoice, is_users: bool, force: bool
) -> ImageChoice:
    if removal is None or (removal.last and image.version and image.version[:2] <= removal.last[:2]):
        return image
    message = f"{model_id} needs {removal.what}, which {image.image} lacks: {removal.why}."
    repository = split_reference(image.image)[0]
    if not f"/{repository}".endswith(f"/{REPOSITORY}"):
        # Another build may carry a plugin, and its tag need not tell its release.
        warning = f"{model_id} needs {removal.what}, which {image.image} may lack: {removal.why}."
        return replace(image, warnings=(*image.warnings, warning))
    first_image = parse_version(bundled("removed")["first_official_image"])
    older = None
    if removal.last and first_image and removal.last >= first_image:
        older = f"{repository}:v{format_version(removal.last)}"
    if older and not is_users:
        why = f"{older} is the last release with {removal.what}, so it lacks later fixes; --image overrides it."
        return ImageChoice(older, removal.last, (Change("image", why),))
    fix = f"{f'Use --image {older}.' if older else removal.alternative} --force tries it anyway."
    return replace(image, warnings=(*image.warnings, *overrule(Refusal(removal.code, message, fix), force)))

"""Small recipes of our own, and the steps from one to its settings."""

import functools
import json
from pathlib import Path

import pytest
import yaml

from instinct_serve.arguments import parse_arguments, render
from instinct_serve.cli.commands import plan as plan_command
from instinct_serve.cli.parser import Parser
from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.recipes.catalog import Catalog
from instinct_serve.recipes.checkout import fetch_recipes
from instinct_serve.recipes.images import choose_image
from instinct_serve.recipes.layering import layer_settings
from instinct_serve.recipes.schema import clean_recipe
from instinct_serve.recipes.selection import select

CORPUS = Path(__file__).resolve().parents[3] / "shared/corpus"
needs_corpus = pytest.mark.skipif(not (CORPUS / "recipes").is_dir(), reason="needs the recipes in ../shared")
ROCM = "vllm/vllm-openai-rocm"
STABLE = f"{ROCM}:v0.33.0"
MODEL = "acme/Wren-7B"
MI300X, MI355X = named_hardware("mi300x"), named_hardware("mi355x")


def recipe(args=(), env=None, model=None, **sections):
    return {
        "meta": {"tasks": ["text"]},
        "model": {"min_vllm_version": "0.20.0", "base_args": list(args), "base_env": env or {}, **(model or {})},
        "variants": {"default": {"precision": "bf16", "vram_minimum_gb": 17}},
        **sections,
    }


def catalog_of(document=None, name=MODEL, image=STABLE):
    return Catalog(image, {name: clean_recipe(document, name)} if document else {})


def settings_of(document, name=MODEL, gpu="mi300x", image=None, traits=None, variant=None, user=(), tp=1, **options):
    catalog, hardware = catalog_of(document, name), named_hardware(gpu)
    selection = select(catalog, name, hardware, variant=variant)
    choice = choose_image(catalog, selection, hardware, asked=image)
    return layer_settings(
        selection, hardware, choice, traits, tp=tp, user_arguments=parse_arguments(user, "user"), **options
    )


def flags(settings):
    return {argument.flag: argument.value for argument in settings.arguments}


def words(settings):
    return render(settings.arguments)


def changed(result):
    return {change.what for change in result.changes if change.why}


def write_checkout(folder, recipes):
    """Each recipe is a document, or a file's text or bytes."""
    for name, content in recipes.items():
        path = folder / "models" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(content, sort_keys=False) if isinstance(content, dict) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder)


def run_plan(*args):
    """What `serve.py plan` prints, without the cost of a process."""
    parser = Parser("plan", plan_command.EXAMPLES)
    plan_command.add_arguments(parser)
    try:
        options = parser.read([str(arg) for arg in args])
        options.as_text = False
        return plan_command.run(options)
    except Refusal as refusal:
        return refusal.to_json()


@functools.cache
def corpus_catalog():
    recipes, skipped = fetch_recipes(str(CORPUS / "recipes"), seconds=1)
    assert not skipped
    return Catalog(STABLE, recipes)


def corpus_cases(name):
    return json.loads((CORPUS / name).read_text())

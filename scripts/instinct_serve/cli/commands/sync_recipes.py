"""Refresh vLLM's recipes and the newest image tag."""

import argparse
from typing import Any

from instinct_serve.api import Client
from instinct_serve.cli.text import Page
from instinct_serve.recipes.sync import SOURCE

EXAMPLES = (
    "sync-recipes",
    "sync-recipes --force",
    "sync-recipes --source ~/recipes --image vllm/vllm-openai-rocm:v0.33.0",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        metavar="DIR|GIT_URL",
        help=f"a checkout or mirror of vllm-project/recipes; later refreshes use it too (default: {SOURCE} or GitHub)",
    )
    parser.add_argument("--image", metavar="REF", help="use this image and skip Docker Hub; daily refreshes keep it")
    parser.add_argument("--force", action="store_true", help="sync even if the cache is under 24 hours old")


def run(options: argparse.Namespace) -> dict[str, Any]:
    return Client.sync_recipes(options.source, options.image, options.force, options.offline)


def show(page: Page, result: dict[str, Any]) -> None:
    if "fetched_at" not in result:
        return
    unchanged = "Recipes in use" if "error" in result else "Recipes are under 24 hours old; --force syncs them anyway"
    rows = {"Recipes": "model_count", "Image": "docker_image", "Fetched": "fetched_at", "Cache": "cache"}
    title = "Recipes synced" if result["refreshed"] else unchanged
    page.pairs(title, ((name, result[key]) for name, key in rows.items()))
    skipped = [f"{entry['recipe']}: {entry['why']}" for entry in result["skipped"]]
    if more := result["skipped_count"] - len(skipped):
        skipped.append(f"{more} more, named in the cache under `skipped`")
    page.bullets("Skipped", skipped)
    page.bullets("Warnings", result.get("warnings", []), "yellow")

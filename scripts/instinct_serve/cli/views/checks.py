"""What was proved of an endpoint, and up to what length."""

from collections.abc import Mapping
from typing import Any

from instinct_serve.cli.text import Page


def show_checks(page: Page, result: Mapping[str, Any]) -> None:
    if not result.get("checks"):
        return
    page.line()
    page.table(
        ("Check", "Verdict", "Detail"), ((one["check"], one["verdict"], one["detail"]) for one in result["checks"])
    )
    if tokens := result.get("verified_tokens"):
        context = f", in a context of {result['max_model_len']:,}" if result.get("max_model_len") else ""
        page.line(f"\nAnswers are proved up to a prompt of {tokens:,} tokens{context}.")

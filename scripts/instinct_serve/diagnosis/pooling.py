"""The proof of an embedder or a reranker: what means the same must come out nearest, or first."""

import json
import math
from collections.abc import Sequence
from typing import Any

from instinct_serve.diagnosis.answers import Verdict

POOLING_PATHS = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}
# A text, its paraphrase and an unrelated one; a query, its answer and unrelated passages. They are easy on purpose.
_CASES = {
    "embed": (
        ("A cat is sleeping on the sofa.", "The cat naps on the couch.", "Interest rates rose last quarter."),
        ("How do I reset my password?", "How can I change a forgotten password?", "The volcano erupted at dawn."),
        ("The train arrived late.", "The train was delayed.", "She baked bread with rye flour."),
    ),
    "rerank": (
        ("What is the capital of France?", "Paris is the capital of France.", "Bees make honey.", "Iron rusts."),
        ("How many legs has a spider?", "A spider has eight legs.", "The shop opens at nine.", "Rain fell."),
        ("Who wrote Hamlet?", "Shakespeare wrote Hamlet.", "Water boils when heated.", "The bus is red."),
    ),
}


def pooling_body(task: str, served_name: str, first: str, *others: str) -> "dict[str, Any]":
    if task == "embed":
        return {"model": served_name, "input": [first, *others], "encoding_format": "float"}
    return {"model": served_name, "query": first, "documents": list(others)}


def pooling_questions(task: str, served_name: str) -> "list[dict[str, Any]]":
    """The right one moves from case to case, so that a server which keeps the given order cannot pass."""
    bodies = []
    for number, (first, right, *others) in enumerate(_CASES[task]):
        others.insert(_place(task, number), right)
        bodies.append(pooling_body(task, served_name, first, *others))
    return bodies


def _place(task: str, number: int) -> int:
    return (number + 1) % (len(_CASES[task][number]) - 1)


def pooling_scores(task: str, body_text: str) -> "list[float] | None":
    """For each of the other texts, its cosine with the first or its relevance. None unless all are real numbers."""
    try:
        reply = json.loads(body_text)
        rows = sorted(reply["data" if task == "embed" else "results"], key=lambda row: row["index"])
        if task == "embed":
            scores = [_cosine(rows[0]["embedding"], row["embedding"]) for row in rows[1:]]
        else:
            scores = [float(row["relevance_score"]) for row in rows]
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        return None
    return scores if scores and all(map(math.isfinite, scores)) else None


def _cosine(one: "Sequence[float]", other: "Sequence[float]") -> float:
    return sum(one[at] * other[at] for at in range(max(len(one), len(other)))) / math.hypot(*one) / math.hypot(*other)


def judge_pooling(task: str, body_texts: "Sequence[str]") -> Verdict:
    """Judge the 200 responses to `pooling_questions`. One miss may be a weak model's; more are a fault."""
    missed = []
    for number, text in enumerate(body_texts):
        scores, (first, _, *others) = pooling_scores(task, text), _CASES[task][number]
        if not scores or len(scores) != len(others) + 1:
            return Verdict("garbled", f"Its {'vectors' if task == 'embed' else 'scores'} are empty, zero or NaN.")
        if scores.pop(_place(task, number)) <= max(scores):
            missed.append(first)
    what = "a paraphrase was nearer than an unrelated text" if task == "embed" else "the relevant passage ranked first"
    text = f"In {len(body_texts) - len(missed)} of {len(body_texts)} cases {what}."
    return Verdict("right" if not missed else "wrong" if len(missed) == 1 else "garbled", text)

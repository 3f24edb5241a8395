"""The judge of an embedder's and a reranker's answers, and of an adapter's."""

import json

import pytest

from instinct_serve.diagnosis.answers import judge_adapter
from instinct_serve.diagnosis.pooling import judge_pooling, pooling_questions
from rig.scripted_vllm import vector_of


def embedded(vector=vector_of):
    rows = ([vector(text) for text in body["input"]] for body in pooling_questions("embed", "m"))
    return [json.dumps({"data": [{"index": at, "embedding": one} for at, one in enumerate(row)]}) for row in rows]


def ranked(*rows):
    results = ([{"index": at, "relevance_score": score} for at, score in enumerate(row)] for row in rows)
    return [json.dumps({"results": one[::-1]}) for one in results]


def test_vectors_that_follow_the_words_pass():
    assert judge_pooling("embed", embedded()).kind == "right"


@pytest.mark.parametrize("vector", [[0, 0], [1, 2], [float("nan"), 1], [None, None], [], "AAAA"])
def test_vectors_that_say_nothing_fail(vector):
    assert judge_pooling("embed", embedded(lambda text: vector)).kind == "garbled"


def test_one_miss_is_a_weak_model_and_a_fixed_order_is_a_fault():
    assert judge_pooling("rerank", ranked([0, 9, 1], [-5, -4, 3], [2, 1, 0])).kind == "right"
    assert judge_pooling("rerank", ranked([0, 9, 1], [-5, -4, 3], [0, 1, 2])).kind == "wrong"
    for scores in ([3, 2, 1], [1, 2, 3], [0.5, 0.5, 0.5], [1], [None, 1, 2]):
        assert judge_pooling("rerank", ranked(*[scores] * 3)).kind == "garbled"


@pytest.mark.parametrize(("text", "is_fault"), [("3", False), ("Paris.", False), ("", False), ("!" * 16, True)])
def test_an_adapter_may_answer_in_its_own_way(text, is_fault):
    assert (judge_adapter(json.dumps({"choices": [{"text": text}]})).kind == "garbled") == is_fault

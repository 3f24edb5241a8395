"""Upstream's own commands are the reference: whatever differs from them must be listed as a change."""

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.recipes.images import choose_image
from instinct_serve.recipes.layering import layer_settings
from instinct_serve.recipes.selection import select
from recipes.support import changed, corpus_cases, corpus_catalog, needs_corpus

pytestmark = needs_corpus
OURS = {"--distributed-executor-backend"}
OF_THE_GROUP = {"--nnodes", "--node-rank", "--master-addr", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


def differing(tokens, env, settings):
    theirs = {argument.flag: argument.values for argument in parse_arguments(tokens, "")}
    ours = {argument.flag: argument.values for argument in settings.arguments}
    names = {name for name in theirs.keys() | (ours.keys() - OURS) if theirs.get(name) != ours.get(name)}
    return names | {name for name, value in env.items() if settings.env.get(name) != value}


def test_single_node_commands_differ_only_with_a_reason():
    cases = [case for case in corpus_cases("cases/recipes.json") if "refuse" not in case]
    unexplained, different = {}, 0
    for case in cases:
        hardware = named_hardware(case["hardware"])
        selection = select(corpus_catalog(), case["hf_id"], hardware, variant=case["variant"])
        image = choose_image(corpus_catalog(), selection, hardware, allow_nightly=True)
        settings = layer_settings(selection, hardware, image, None, tp=selection.default_tp)
        assert (selection.model_id, selection.default_tp) == (case["model_id"], case["tp"])
        names = differing(case["args"], case["env"], settings)
        names |= {"image"} if case["image_source"] == "pinned" and image.image != case["image"] else set()
        if silent := names - changed(settings) - changed(image):
            unexplained[case["hf_id"], case["variant"], case["hardware"]] = silent
        different += bool(names - {"--enable-auto-tool-choice", "--tool-call-parser"})
    assert not {key: names for key, names in unexplained.items() if names != {"--enable-auto-tool-choice"}}
    assert different <= len(cases) / 4


def test_what_upstream_rules_out_is_refused():
    for case in (case for case in corpus_cases("cases/recipes.json") if "refuse" in case):
        with pytest.raises(Refusal) as refused:
            select(corpus_catalog(), case["hf_id"], named_hardware(case["hardware"]), variant=case["variant"])
        chat = case["refuse"] not in ("omni", "non_chat")
        assert refused.value.code.startswith("unsupported_" if chat else "not_a_chat_model"), case


def test_multi_node_commands_differ_only_with_a_reason():
    strategies = {"multi_node_tp": {"tp": 16}, "multi_node_tp_pp": {"tp": 8, "pp": 2}}
    cases = [case for case in corpus_cases("multinode_commands.json") if case["strategy"] in strategies]
    assert cases
    for case in cases:
        hardware = named_hardware(case["hardware"])
        selection = select(corpus_catalog(), case["hf_id"], hardware, variant="default", force=True, nodes=2)
        image = choose_image(corpus_catalog(), selection, hardware, allow_nightly=True)
        settings = layer_settings(selection, hardware, image, None, nodes=2, **strategies[case["strategy"]])
        if case["upstream_allows"]:
            silent = differing(case["head_argv"][3:], case["env"], settings) - changed(settings) - OF_THE_GROUP
            assert silent <= {"--enable-auto-tool-choice"}, case

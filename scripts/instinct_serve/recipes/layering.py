"""Layer vLLM's arguments and environment: GPU defaults, the recipe, our workarounds, the goal, the user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from instinct_serve.arguments import ACCUMULATING, Argument, Arguments, is_on, value_of
from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import Hardware
from instinct_serve.recipes.attention import attention_backend
from instinct_serve.recipes.borrowing import drop_publishers_own
from instinct_serve.recipes.corrections import correct
from instinct_serve.recipes.dependencies import missing_packages
from instinct_serve.recipes.draft import Draft, Settings
from instinct_serve.recipes.features import feature_layers, read_features
from instinct_serve.recipes.gpus import gpu_config
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.json_flags import join_fields, json_object
from instinct_serve.recipes.parsers import AUTO_TOOL_CHOICE, PARSER_FLAGS, set_parsers
from instinct_serve.recipes.resolve import DEFAULT_STRATEGY, Layer, Variant, uses_expert_parallelism
from instinct_serve.recipes.selection import Selection
from instinct_serve.recipes.tasks import add_task
from instinct_serve.recipes.tokens import read_tokens
from instinct_serve.recipes.traits import ModelTraits
from instinct_serve.recipes.user_checks import check_users
from instinct_serve.recipes.workarounds import Situation, apply_goal, apply_workarounds

__all__ = ["Settings", "layer_settings"]

_TP = "--tensor-parallel-size"
_EXECUTOR = "--distributed-executor-backend"
_EXPERT_PARALLEL = "--enable-expert-parallel"
_REMOTE_CODE = "--trust-remote-code"


@dataclass(frozen=True)
class _Layout:
    tp: int
    pp: int
    dp: int
    nodes: int

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def sizes(self) -> dict[str, int]:
        return {_TP: self.tp, "--pipeline-parallel-size": self.pp, "--data-parallel-size": self.dp}


def layer_settings(
    selection: Selection,
    hardware: Hardware,
    image: ImageChoice,
    traits: ModelTraits | None,
    *,
    tp: int,
    pp: int = 1,
    dp: int = 1,
    nodes: int = 1,
    goal: str | None = None,
    enable: Sequence[str] = (),
    disable: Sequence[str] = (),
    user_arguments: Arguments = (),
    user_env: Mapping[str, str] | None = None,
) -> Settings:
    """The changes and warnings of `selection` and `image` are not repeated in the result."""
    variant, layout, draft = selection.on(hardware), _Layout(tp, pp, dp, nodes), Draft()
    enabled, disabled = read_features(variant, enable), read_features(variant, disable)
    for_experts = _why_expert_parallel(selection, traits, layout) if goal == "throughput" else None
    strategy = _strategy(variant, layout, bool(for_experts))
    layers = [*variant.layers(strategy), *feature_layers(variant, strategy, enabled, disabled)]
    _add_recipe(draft, selection, layers, quiet=variant.default_features() | enabled.keys())
    _drop_recipes_layout(draft, selection, layout)
    correct(draft, hardware, image)
    if traits and selection.borrowed:
        drop_publishers_own(draft, traits, variant.entry.get("precision"), set(enabled))
    if traits and not selection.exact and traits.config.get("quantization_config"):
        draft.drop("--quantization", "Dropped: it is for another checkpoint, and this one states its own.")
    if traits and traits.is_dense:
        draft.drop(_EXPERT_PARALLEL, "Dropped: this checkpoint has no experts.")
    for name, value in gpu_config(hardware)["env_defaults"].items():
        if name not in draft.env:
            draft.put_env(name, value, f"{hardware.gfx} default")
    _add_layout(draft, variant, traits, layout, strategy, for_experts)
    chats = selection.task == "chat"
    set_parsers(draft, selection, traits, image.version, off=disabled if chats else PARSER_FLAGS)
    if not selection.recipe or selection.borrowed:
        _trust_remote_code(draft, traits)
    names = f"{selection.model_id} {selection.recipe_id}" if selection.borrowed else selection.model_id
    situation = Situation(names, traits, hardware, image.version, tp * pp, dp)
    apply_workarounds(draft, situation)
    if goal:
        apply_goal(draft, situation, goal)
    _add_users(draft, user_arguments, user_env or {})
    if not chats:
        add_task(draft, selection, traits)
    join_fields(draft)
    # Last, since it depends on every other layer and yields to each.
    if chats and (backend := attention_backend(situation, draft.arguments, draft.env)):
        draft.put(*backend)
    draft.warnings += check_users(user_arguments, user_env or {}, image.version)
    draft.warnings += missing_packages(variant, image.version)
    draft.warnings += _cautions(
        draft, traits if chats else None, "reasoning" in enabled and "reasoning" not in variant.features
    )
    return draft.finish()


def _why_expert_parallel(selection: Selection, traits: ModelTraits | None, layout: _Layout) -> str | None:
    """Within a node, most models were measured to be slower with it."""
    advice = bundled("goals")["expert_parallel"]
    if layout.nodes > 1:
        return str(advice["across_nodes"])
    names = " ".join(traits.model_types) if traits else selection.model_id
    return f"{advice['why']} {advice['source']}" if re.search(advice["models"], names, re.IGNORECASE) else None


def _strategy(variant: Variant, layout: _Layout, prefers_experts: bool) -> str:
    """Upstream's name for the layout, under which the recipe keeps its overrides."""
    scope = "multi_node" if layout.nodes > 1 else "single_node"
    if layout.nodes > 1 and layout.pp > 1:
        return "multi_node_tp_pp"
    plain, expert = f"{scope}_tp", f"{scope}_dep" if layout.dp > 1 else f"{scope}_tep"
    wants_experts = prefers_experts or not variant.offers(plain)
    return expert if wants_experts and layout.gpus > 1 and variant.offers(expert) else plain


def _add_recipe(draft: Draft, selection: Selection, layers: Sequence[Layer], quiet: set[str]) -> None:
    """`quiet` holds the features that are on by the recipe's or the user's wish."""
    for layer in layers:
        origin = f"recipe: {layer.section}" if selection.source == "recipe" else "profile"
        unasked = layer.section == "feature tool_calling" and "tool_calling" not in quiet
        arguments, changes = read_tokens(layer.tokens, origin)
        draft.note(changes)
        for argument in arguments:
            earlier = draft.get(argument.key)
            if earlier and earlier.flag != argument.flag:
                draft.drop(earlier.key, f"Dropped: the recipe's later {argument.flag} replaces it.")
            draft.put(argument, "Tool calling is on unless you --disable tool_calling." if unasked else None)
        for name, value in layer.env.items():
            draft.put_env(name, value, origin)


def _drop_recipes_layout(draft: Draft, selection: Selection, layout: _Layout) -> None:
    for key, size in layout.sizes.items():
        stated = draft.get(key)
        same = stated is not None and (stated.flag, stated.value) == (key, str(size)) and (size > 1 or key == _TP)
        draft.drop(key, None if same else f"The recipe has {value_of(draft.arguments, key)}; this plan has {size}.")
    if selection.tp == layout.tp:
        draft.reasons.pop(_TP, None)
    elif selection.tp and layout.nodes == 1:
        draft.reasons[_TP] = f"The recipe has {selection.tp}; this plan has {layout.tp}."
    context = value_of(draft.arguments, "--decode-context-parallel-size")
    if context and context not in [str(part) for part in range(1, layout.tp + 1) if layout.tp % part == 0]:
        draft.drop("--decode-context-parallel-size", f"Dropped: it must divide the tensor parallel size, {layout.tp}.")
    if value_of(draft.arguments, _EXECUTOR) not in (None, "mp"):
        draft.drop(_EXECUTOR, "vLLM's own mp executor runs this plan.")


def _add_layout(
    draft: Draft, variant: Variant, traits: ModelTraits | None, layout: _Layout, strategy: str, for_experts: str | None
) -> None:
    for key, size in layout.sizes.items():
        if size > 1 or key == _TP:
            draft.put(Argument(key, (str(size),), "layout"))
    is_known = traits is not None and (traits.is_moe or traits.is_dense)
    is_moe = traits.is_moe if traits and is_known else variant.stated("architecture") == "moe"
    if is_moe and layout.gpus > 1 and draft.get(_EXECUTOR) is None:
        draft.put(Argument(_EXECUTOR, ("mp",), "layout: MoE on several GPUs"))
    if uses_expert_parallelism(strategy):
        draft.reasons[_EXPERT_PARALLEL] = for_experts or "The recipe offers no layout without it here."
    if layout.gpus < variant.min_gpus(strategy):
        draft.warnings.append(f"The recipe asks for at least {variant.min_gpus(strategy)} GPUs in this layout.")
    elif strategy != DEFAULT_STRATEGY and "compatible_strategies" in variant.recipe and not variant.offers(strategy):
        draft.warnings.append(f"The recipe does not list this layout ({strategy}), so it may not start.")


def _trust_remote_code(draft: Draft, traits: ModelTraits | None) -> None:
    if traits is None or traits.needs_remote_code:
        cause = "The config needs it" if traits else "There is no recipe and the config could not be read"
        why = f"{cause}, so Python code from the model's repository may run; `-- --no-trust-remote-code` forbids it."
        draft.put(Argument(_REMOTE_CODE, (), "config" if traits else "generic default"), why)


def _add_users(draft: Draft, arguments: Arguments, env: Mapping[str, str]) -> None:
    for argument in arguments:
        earlier = None if argument.key in ACCUMULATING else draft.get(argument.key)
        if earlier and (earlier.flag, earlier.values) != (argument.flag, argument.values):
            draft.reasons.pop(earlier.flag, None)
            if earlier.origin.startswith(("recipe", "workaround")):
                draft.reasons[earlier.flag] = f"Yours replaces the {earlier.origin.split()[0].strip(':,')}'s."
        elif earlier is None:
            draft.reasons.pop(argument.flag, None)
        draft.put(replace(argument, origin="user"))
    for name, value in env.items():
        draft.reasons.pop(name, None)
        replaces = draft.env.get(name, value) != value
        draft.put_env(name, value, "user", f"Yours replaces {draft.env[name]}." if replaces else None)
    _pair_tool_flags(draft)


def _pair_tool_flags(draft: Draft) -> None:
    parser = draft.get(PARSER_FLAGS["tool_calling"])
    if parser is None and is_on(draft.arguments, AUTO_TOOL_CHOICE):
        message = f"vLLM does not start with {AUTO_TOOL_CHOICE} and no tool parser."
        raise Refusal("usage", message, fix=f"Add --tool-call-parser NAME after `--`, or leave out {AUTO_TOOL_CHOICE}.")
    if parser and draft.get(AUTO_TOOL_CHOICE) is None:
        draft.put(Argument(AUTO_TOOL_CHOICE, (), "pairs the tool parser"), "Your tool parser does nothing without it.")


def _cautions(draft: Draft, traits: ModelTraits | None, wants_reasoning: bool) -> list[str]:
    cautions, pointed_out = [], bundled("recipe_rules")["flags_to_point_out"]
    speculation = json_object(draft.get("--speculative-config")) or {}
    drafter = str(speculation.get("model") or value_of(draft.arguments, "--speculative-config.model"))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", drafter):  # a Hub id
        origins = [one.origin for one in draft.arguments if one.key.startswith("--speculative-config")]
        way_out = "" if "user" in origins else "; --disable spec_decoding leaves it out"
        cautions.append(f"Speculative decoding also downloads {drafter[:120]}{way_out}.")
    for argument in (one for one in draft.arguments if one.origin.startswith("recipe")):
        # vLLM's parser takes abbreviations.
        effects = (text for flag, text in pointed_out.items() if flag.startswith(argument.key))
        if effect := next(effects, None):
            cautions.append(f"The recipe sets {argument.flag} {(argument.value or '')[:120]}: {effect}.")
    if wants_reasoning and draft.get(PARSER_FLAGS["reasoning"]) is None:
        cautions.append("No reasoning parser is known for this model; name one with `-- --reasoning-parser NAME`.")
    brings_template = draft.get("--chat-template") or value_of(draft.arguments, "--tokenizer-mode") not in (
        None,
        "auto",
    )
    if traits and traits.chat_template == "" and not brings_template:
        cautions.append("This checkpoint has no chat template, like a base model: only /v1/completions may work.")
    return cautions

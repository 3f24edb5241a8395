"""Give a model tool and reasoning parsers that exist in the image and suit its tokenizer."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from instinct_serve.arguments import Argument, is_on
from instinct_serve.files import bundled
from instinct_serve.recipes.corrections import MENDED
from instinct_serve.recipes.draft import Draft
from instinct_serve.recipes.profiles import profile_of
from instinct_serve.recipes.selection import Selection
from instinct_serve.recipes.traits import ModelTraits
from instinct_serve.versions import Version, parse_version

AUTO_TOOL_CHOICE = "--enable-auto-tool-choice"
PARSER_FLAGS = {"tool_calling": "--tool-call-parser", "reasoning": "--reasoning-parser"}
_PLUGIN_FLAGS = {
    "tool_calling": ("--tool-parser-plugin", "--tool-call-parser-plugin"),
    "reasoning": ("--reasoning-parser-plugin",),
}
_MAX_TEMPLATE = 100_000


def set_parsers(
    draft: Draft, selection: Selection, traits: ModelTraits | None, version: Version | None, off: Collection[str]
) -> None:
    """`off` holds the features that the user disabled."""
    for feature, flag in PARSER_FLAGS.items():
        usable = _replace_plugin(draft, feature, version)
        if feature in off:
            draft.drop(flag)
        elif usable:
            if selection.borrowed and traits:
                _drop_if_template_differs(draft, feature, traits, version)
            if not selection.exact and traits:
                _drop_if_tokens_lack(draft, feature, traits)
            if draft.get(flag) is None and (feature == "tool_calling" or not selection.recipe or not selection.exact):
                _add_parser(draft, feature, selection, traits, version)
    parser = draft.get(PARSER_FLAGS["tool_calling"])
    if parser is None:
        draft.drop(AUTO_TOOL_CHOICE, None if "tool_calling" in off else "Dropped: it needs a tool parser.")
    elif not is_on(draft.arguments, AUTO_TOOL_CHOICE):
        unpaired = parser.origin.startswith("recipe")
        why = "The recipe's tool parser does nothing without it." if unpaired else None
        draft.put(Argument(AUTO_TOOL_CHOICE, (), MENDED if unpaired else parser.origin), why)


def family_parser(feature: str, traits: ModelTraits, version: Version | None) -> str | None:
    for rule in bundled("parsers")["families"][feature]:
        if (
            any(re.fullmatch(rule["model_types"], name) for name in traits.model_types)
            and _is_in(version, rule)
            and _has_tokens(traits, rule)
            and re.search(rule.get("template", ""), (traits.chat_template or "")[:_MAX_TEMPLATE], re.DOTALL)
        ):
            return str(rule["parser"])
    return None


def _add_parser(
    draft: Draft, feature: str, selection: Selection, traits: ModelTraits | None, version: Version | None
) -> None:
    flag = PARSER_FLAGS[feature]
    # A recipe's quantized variants have the tokenizer of the model that it is named after.
    profile = profile_of(selection.model_id) or (profile_of(selection.recipe_id) if selection.exact else {})
    if feature == "tool_calling" and (parser := profile.get("tool_parser")):
        draft.put(Argument(flag, (parser,), "profile"), f"The recipe names none; our profile has {parser}.")
    elif traits and (parser := family_parser(feature, traits, version)):
        why = f"No recipe names one; {parser} suits this model's config and tokenizer."
        draft.put(Argument(flag, (parser,), "model family"), why)
    elif feature == "tool_calling":
        parser = bundled("parsers")["generic_tool_parser"]
        why = f"None is known for this model; with the generic {parser}, tool calls may come back as plain text."
        draft.put(Argument(flag, (parser,), "generic default"), why)


def _replace_plugin(draft: Draft, feature: str, version: Version | None) -> bool:
    """False if the model's parser is a plugin for which vLLM has nothing of its own."""
    plugins = [flag for flag in _PLUGIN_FLAGS[feature] if draft.get(flag)]
    for flag in plugins:
        draft.drop(flag, "Dropped: the image lacks this file.")
    flag, known = PARSER_FLAGS[feature], bundled("parsers")
    parser = draft.get(flag)
    if parser and parser.value is None:
        draft.drop(flag, "Dropped: the recipe gives it no value.")
    if not plugins or parser is None or parser.value in known["built_in"][feature]:
        return True
    own = known["plugin_replacements"].get(parser.value)
    if own and all(_is_in(version, rule) for rule in known["families"][feature] if rule["parser"] == own):
        draft.put(Argument(flag, (own,), MENDED), f"vLLM's own {own} replaces the plugin's {parser.value}.")
        return True
    draft.drop(flag, "Dropped: only the plugin has this parser.")
    draft.warnings.append(f"{feature} is off: this model's parser is a plugin that the image lacks.")
    return False


def _drop_if_tokens_lack(draft: Draft, feature: str, traits: ModelTraits) -> None:
    """Another release's parser may look for tokens that this one does not have, and then fails every request."""
    parser = draft.get(PARSER_FLAGS[feature])
    rules = [rule for rule in bundled("parsers")["families"][feature] if parser and rule["parser"] == parser.value]
    if traits.special_tokens and not all(_has_tokens(traits, rule) for rule in rules):
        draft.drop(PARSER_FLAGS[feature], "Dropped: this release's tokenizer lacks that parser's tokens.")


def _drop_if_template_differs(draft: Draft, feature: str, traits: ModelTraits, version: Version | None) -> None:
    """A fine-tune may call tools or think in another way than its base. Its own template shows how."""
    parser = draft.get(PARSER_FLAGS[feature])
    if parser is None or not traits.chat_template:
        return
    rules = (rule for rule in bundled("parsers")["families"][feature] if rule["parser"] == parser.value)
    can_tell = any(re.fullmatch(rule["model_types"], name) for rule in rules for name in traits.model_types)
    if can_tell and family_parser(feature, traits, version) != parser.value:
        draft.drop(parser.key, "Dropped: this checkpoint's template does not bear out its base model's parser.")


def _has_tokens(traits: ModelTraits, rule: Mapping[str, Any]) -> bool:
    """Some tokenizer configs list no tokens; the template then shows which the model uses."""
    evidence = traits.special_tokens or traits.chat_template or ""
    return all(token in evidence for token in rule.get("tokens", ()))


def _is_in(version: Version | None, rule: Mapping[str, Any]) -> bool:
    return version is None or version >= (parse_version(rule["since"]) or version)

"""Warn of what is wrong with the user's own flags and variables. They are never changed."""

import json
import re
from collections.abc import Iterator, Mapping

from instinct_serve.arguments import Argument, Arguments
from instinct_serve.files import bundled
from instinct_serve.recipes.json_flags import json_object
from instinct_serve.recipes.names import flags_in, is_removed_flag, names_in, nearest, releases, spans
from instinct_serve.versions import Version, format_version, parse_version

_PLUGINS = {"--tool-call-parser": "--tool-parser-plugin", "--reasoning-parser": "--reasoning-parser-plugin"}
_FAILS = "it will not start with that"


def check_users(arguments: Arguments, env: Mapping[str, str], version: Version | None) -> list[str]:
    """At most one warning for each setting."""
    given = {argument.key for argument in arguments}
    found = [next(_about_flag(argument, given, version), None) for argument in arguments]
    found += [next(_about_variable(name, value, version), None) for name, value in env.items()]
    return list(filter(None, found))


def _about_flag(argument: Argument, given: set[str], version: Version | None) -> Iterator[str]:
    rules, written = bundled("user_settings"), argument.flag.partition(".")[0][:80]
    if written.startswith("-O"):
        return
    meant = _completions(written, version)
    flag = meant[0] if len(meant) == 1 and written.startswith("--") else argument.key.partition(".")[0]
    if is_removed_flag(flag, version):
        yield _removed(flag, written, version, _FAILS)
    elif len(meant) > 1:
        yield f"Your {written} could be {' or '.join(meant[:3])}, so vLLM will not start. Write it in full."
    elif not meant:
        yield from _unknown("flags", flag, written, version, _FAILS)
    if written.startswith(("--no-", "--disable-")):
        return
    if danger := rules["dangerous"].get(flag) or rules["dangerous"].get(f"{flag} {argument.value}"):
        is_root = flag == "--allowed-local-media-path" and not (argument.value or "x").strip("/.")
        yield f"Your {flag} {danger}{', which is the whole container' * is_root}."
    if flag == "--allowed-origins":
        yield from _about_origins(" ".join(argument.values))
    field = argument.key.partition(".")[2]
    settings = {f"{flag}.{field}" if field else flag: argument.value}
    settings |= {f"{flag}.{name[:80]}": value for name, value in (json_object(argument) or {}).items()}
    for name, value in settings.items():
        if "." in name and is_removed_flag(name, version):
            yield _removed(name, name, version, _FAILS)
        yield from _cannot_run(name, value)
    if argument.value and spans(flag) and _PLUGINS.get(flag) not in given:
        yield from _about_choice(flag, argument.value[:80], version)


def _about_origins(text: str) -> Iterator[str]:
    example = """Write it as '["https://chat.example.com"]'."""
    try:
        origins = json.loads(text)
    except (ValueError, RecursionError):
        yield f"Your --allowed-origins is not JSON, so vLLM will not start. {example}"
        return
    if not isinstance(origins, list):
        yield f"Your --allowed-origins is not a list, so vLLM may let in other origins than you mean. {example}"
    elif not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*]+", str(origin)) for origin in origins):
        yield f"Your --allowed-origins has what no browser sends, such as a path or a last slash. {example}"


def _completions(written: str, version: Version | None) -> list[str]:
    """The flags that vLLM's parser could read it as."""
    known = flags_in(version)
    if written in known:
        return [written]
    if not written.startswith("--"):
        return []
    # Listed flags go first, since not all of their opposites exist.
    longer = sorted(flag for flag in known if flag.startswith(written))
    return [flag for flag in longer if flag in spans("flags")] or longer


def _about_choice(flag: str, value: str, version: Version | None) -> Iterator[str]:
    name = value.upper() if flag == "--attention-backend" else value
    if name != "AUTO" and name not in names_in(flag, version):
        yield from _unknown(flag, name, f"{flag} {value}", version, _FAILS)


def _about_variable(name: str, value: str, version: Version | None) -> Iterator[str]:
    rules, known = bundled("user_settings"), names_in("variables", version)
    is_on = value.lower() not in ("", "0", "false")
    ignored_since = parse_version(rules["ignored_since"].get(name, ""))
    if is_on and (danger := rules["dangerous"].get(name)):
        yield f"Your {name} {danger}."
    if ignored_since and (version is None or version >= ignored_since):
        yield f"{_release(version)} does not heed your {name}. {rules['instead'][name]}"
    if is_on:
        yield from _cannot_run(name, value)
    if name.startswith("VLLM_") and name not in known:
        yield from _unknown("variables", name, name[:80], version, "it has no effect, unless a plugin reads it")
    elif name not in known and (near := nearest(name.upper(), known, 0.93) or _with_prefix(name, known)):
        yield f"vLLM does not read your {name[:80]}. Did you mean {near}?"


def _with_prefix(name: str, known: set[str]) -> str | None:
    """Only for ROCm's own switches: a bare PORT or LOGGING_LEVEL may be meant for another program."""
    return f"VLLM_{name}" if name.startswith("ROCM_USE_") and f"VLLM_{name}" in known else None


def _unknown(kind: str, name: str, shown: str, version: Version | None, effect: str) -> Iterator[str]:
    span, instead = spans(kind).get(name), bundled("user_settings")["instead"].get(name)
    if version and version < releases()[0]:
        return
    if span and span.first and span.is_yet_to_come(version):
        yield f"{_release(version)} lacks your {shown}: {effect}. vLLM {format_version(span.first)} has it."
    elif span or instead:
        yield _removed(name, shown, version, effect)
    else:
        near = nearest(name, flags_in(version) if kind == "flags" else names_in(kind, version), _likeness(kind))
        hint = f" Did you mean {near}?" if near else ""
        if version in releases():
            yield f"{_release(version)} does not know your {shown}: {effect}.{hint}"
        else:
            newest = max(release for release in releases() if version is None or release <= version)
            yield f"vLLM {format_version(newest)} does not know your {shown}; this image's release may.{hint}"


def _removed(name: str, shown: str, version: Version | None, effect: str) -> str:
    instead = bundled("user_settings")["instead"].get(name, "Leave it out.")
    return f"{_release(version)} no longer has your {shown}: {effect}. {instead}"


def _likeness(kind: str) -> float:
    """Variables share long prefixes, so unrelated ones look more alike."""
    return 0.88 if kind == "variables" else 0.75


def _cannot_run(name: str, value: object) -> Iterator[str]:
    if f"{name} {value}" in bundled("recipe_rules")["not_in_the_image"]:
        yield f"Your {name} {value} needs a package that the official ROCm image lacks."
    rules = bundled("user_settings")
    words = [name, str(value)[:60]] if name.lower().endswith("backend") else [name]
    pattern = f"{bundled('recipe_rules')['nvidia_only']}|{rules['nvidia_variables']}"
    is_nvidias = any(re.search(pattern, word, re.IGNORECASE) for word in words)
    if is_nvidias and value is not False and not re.search(rules["not_only_nvidia"], " ".join(words), re.IGNORECASE):
        yield f"Your {' '.join(words)} is for NVIDIA GPUs: on ROCm it does nothing, or stops the start. Leave it out."


def _release(version: Version | None) -> str:
    return f"vLLM {format_version(version)}" if version else "The newest vLLM"

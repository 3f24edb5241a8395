"""What to change after a failure, smallest first. The steps and their costs are data/remedies.json and parts.json."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from instinct_serve.arguments import Arguments, find, parse_arguments
from instinct_serve.changes import Remedy
from instinct_serve.diagnosis.edits import ORIGIN, Edit, as_remedy, flag_value, is_flag
from instinct_serve.diagnosis.needs import heavy_cost, is_ruled_out, kinds_of
from instinct_serve.diagnosis.setup import Setup
from instinct_serve.files import bundled
from instinct_serve.versions import Version, parse_version

AITER = "VLLM_ROCM_USE_AITER"
_OUR_SPEED_SETTING = "speed"
_SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}

Step = Mapping[str, Any]


@dataclass(frozen=True)
class _Case:
    details: Mapping[str, str]
    setup: Setup
    kinds: Mapping[str, Mapping[str, Any]]

    @property
    def arguments(self) -> Arguments:
        return self.setup.arguments or ()

    def value(self, name: str) -> str | None:
        return flag_value(self.arguments, name) if is_flag(name) else (self.setup.env or {}).get(name)

    def knows(self, name: str) -> bool:
        return (self.setup.arguments if is_flag(name) else self.setup.env) is not None

    def has(self, name: str, wanted: str) -> bool:
        value = self.value(name)
        return value is not None and re.search(wanted, value, re.IGNORECASE) is not None


def remedies(cause: str, details: Mapping[str, str], setup: Setup) -> tuple[Remedy, ...]:
    """The cures, ready to apply to the plan that `setup` describes."""
    return tuple(as_remedy(edit, setup.arguments or ()) for edit in cures(cause, details, setup))


def cures(cause: str, details: Mapping[str, str], setup: Setup) -> tuple[Edit, ...]:
    """Best first; only those that would change something, and that this model can run with."""
    ladder = bundled("remedies")["causes"].get(cause, {})
    case = _Case(details, setup, kinds_of(setup))
    found: list[Edit] = []
    for edit in _edits(ladder.get("steps", ()), case):
        if not is_ruled_out(edit, case.kinds) and all(edit.settings != other.settings for other in found):
            cost = heavy_cost(edit, case.kinds)
            why = " ".join(filter(None, [ladder.get("because"), edit.why, cost]))
            found.append(replace(edit, why=why, needs_consent=edit.needs_consent or bool(cost)))
    return tuple(found)


def switch_is_on(env: Mapping[str, str], variable: str, version: Version | None = None) -> bool:
    """As vLLM reads its switches. Where the version is not known, a switch that was ever on by default may be."""
    span = bundled("remedies")["on_by_default"].get(variable)
    default = "1" if span is not None and _within(span, version) else "0"
    return env.get(variable, default).strip().lower() in ("1", "true")


def _within(span: Mapping[str, str], version: Version | None) -> bool:
    since, before = (parse_version(span.get(end, "")) for end in ("since", "before"))
    return version is None or ((since is None or since <= version) and (before is None or version < before))


def _edits(steps: Sequence[Step | str], case: _Case) -> Iterator[Edit]:
    for given in steps:
        step = bundled("remedies")["steps"][given] if isinstance(given, str) else given
        if _applies(step, case):
            yield from _KINDS[step.get("kind", "group" if "steps" in step else "change")](step, case)


def _applies(step: Step, case: _Case) -> bool:
    setup = case.setup
    if step.get("with_aiter") and setup.env is not None and not switch_is_on(setup.env, AITER):
        return False
    sizes = [_number(case.value(f"--{way}-parallel-size")) or 1 for way in ("tensor", "data", "pipeline")]
    if step.get("with_several_gpus") and setup.arguments is not None and max(sizes) < 2:
        return False
    return (
        _within(step.get("vllm", {}), setup.version)
        and all(kind in case.kinds for kind in step.get("for", ()))
        and all(name in case.details for name in step.get("given", ()))
        and all(case.details.get(name) in values for name, values in step.get("if", {}).items())
        and all(case.has(name, wanted) for name, wanted in step.get("with", {}).items())
        and not any(case.has(name, wanted) for name, wanted in step.get("not_with", {}).items())
    )


def _number(text: str | None) -> float | None:
    """vLLM's 32k is 32,000 and its 32K is 32,768. `auto` and -1 name no number."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kKmM]?)", (text or "").strip())
    return float(match[1]) * _SUFFIXES[match[2]] if match else None


def _group(step: Step, case: _Case) -> Iterator[Edit]:
    return _edits(step["steps"], case)


def _part(_: Step, case: _Case) -> Iterator[Edit]:
    return _edits(_part_at_fault(case).get("steps", ()), case)


def _part_at_fault(case: _Case) -> Mapping[str, Any]:
    part: Mapping[str, Any] = bundled("parts")["parts"].get(case.details.get("part"), {})
    return part


def _change(step: Step, case: _Case) -> Iterator[Edit]:
    """`and_drop` names settings that would defeat the change, or refuse to start with it."""
    changed = {name: value for name, value in step["set"].items() if _differs(name, value, case)}
    if changed:
        others = {name: None for name, wanted in step.get("and_drop", {}).items() if case.has(name, wanted)}
        yield Edit(changed | others, step["why"], step.get("needs_consent", False))


def _differs(name: str, value: str | None, case: _Case) -> bool:
    if not case.knows(name):
        return True
    if not is_flag(name) and value == "0" and name.startswith("VLLM_ROCM_"):
        return switch_is_on(case.setup.env or {}, name, case.setup.version)
    return case.value(name) != value


def _drop(step: Step, case: _Case) -> Iterator[Edit]:
    """A flag with all its fields. Where the command is not known, the error is taken to show that it was given."""
    keys = [argument.key for argument in case.arguments if argument.key.partition(".")[0] in step["flags"]]
    keys = [key for key in keys if case.value(key) is not None]
    if case.setup.arguments is None and not step.get("is_a_guess"):
        keys = step["flags"][:1]
    if keys:
        yield Edit(dict.fromkeys(keys), step["why"], step.get("needs_consent", False))


def _figure(step: Step, value: float) -> Edit:
    return Edit({step["flag"]: str(value)}, step["why"].format(value=value))


def _take_figure(step: Step, case: _Case) -> Iterator[Edit]:
    """Set a flag to the figure that vLLM's own message names."""
    figure, current = _number(case.details.get(step["detail"])), _number(case.value(step["flag"]))
    if figure is None or figure < step.get("least", 1) or figure == current:
        return
    if current is None or figure < current or step.get("may_raise"):
        yield _figure(step, int(figure))


def _lower(step: Step, case: _Case) -> Iterator[Edit]:
    flag = step["flag"]
    current = _number(case.value(flag)) or case.setup.defaults.get(flag) or bundled("remedies")["defaults"][flag]
    floors = [kind.get("least", {}).get(flag, 0) for kind in case.kinds.values()]
    bound = _number(case.value(step["not_below"])) if "not_below" in step else None
    lowered = max(current * step["factor"], step["least"], bound or 0, *floors)
    value = round(lowered, 2) if step["least"] < 1 else int(lowered)
    if value < current:
        yield _figure(step, value)


def _restore(step: Step, case: _Case) -> Iterator[Edit]:
    """Give the model the value that it cannot do without."""
    for kind in case.kinds.values():
        wanted = kind.get("needs", {}).get(step["flag"])
        if wanted and case.value(step["flag"]) != wanted and case.details.get(step["unless_detail"]) != wanted:
            yield _figure(step, wanted)


def _drop_speed_settings(step: Step, case: _Case) -> Iterator[Edit]:
    """All at once, since retries are few. One that acts on another area than the part at fault stays."""
    area = step.get("area") or _part_at_fault(case).get("area")
    areas, env = bundled("remedies")["areas"], case.setup.env or {}
    ours: dict[str, str | None] = {one.key: None for one in case.arguments if one.origin.startswith(_OUR_SPEED_SETTING)}
    for name, value in env.items():
        # AITER as a whole is the last step of a ladder, whoever turned it on.
        if name != AITER and case.setup.env_origins.get(name, "").startswith(_OUR_SPEED_SETTING):
            ours[name] = "0" if name.startswith("VLLM_") and value.lower() in ("1", "true") else None

    def may_be_at_fault(name: str) -> bool:
        own = next((found for found, names in areas.items() if re.search(names, name, re.IGNORECASE)), None)
        return area is None or own == area or (own is None and "area" not in step)

    chosen = {
        name: value
        for name, value in ours.items()
        if may_be_at_fault(name) and not is_ruled_out(Edit({name: value}, ""), case.kinds)
    }
    if chosen:
        yield Edit(chosen, step["why"].format(settings=", ".join(chosen)))


def _drop_rejected(step: Step, case: _Case) -> Iterator[Edit]:
    """Drop every flag that vLLM rejected at once, with the flags that make no sense without them."""
    said = f"{case.details.get('arguments', '')} {case.details.get('flag', '')}"
    words = re.findall(r"(?<![\w-])--?[A-Za-z][\w.-]*", said)
    yield from _without({argument.key.partition(".")[0] for argument in parse_arguments(words, ORIGIN)}, step, case)


def _drop_one_named(step: Step, case: _Case) -> Iterator[Edit]:
    """Of flags that do not go together, any one may go."""
    for flag in case.details.get("flags", "").split(", "):
        if flag not in step["keep"]:
            yield from _without({flag}, step, case)


def _without(flags: set[str], step: Step, case: _Case) -> Iterator[Edit]:
    data = bundled("remedies")
    rejected = [argument.key for argument in case.arguments if argument.key.partition(".")[0] in flags]
    if not rejected or any(key in data["never_dropped"] for key in rejected):
        return
    partners = [key for flag in rejected for key in data["partners"].get(flag, ()) if find(case.arguments, key)]
    keys = dict.fromkeys([*rejected, *partners])
    costs = dict.fromkeys(data["cost_of_dropping"].get(key, data["cost_of_dropping"]["other"]) for key in rejected)
    why = step["why"].format(rejected=", ".join(dict.fromkeys(rejected)), dropped=", ".join(keys))
    yield Edit(keys, " ".join([why, *costs]))


_KINDS: dict[str, Callable[[Step, _Case], Iterator[Edit]]] = {
    "group": _group,
    "part": _part,
    "change": _change,
    "drop": _drop,
    "take_figure": _take_figure,
    "lower": _lower,
    "restore": _restore,
    "drop_speed_settings": _drop_speed_settings,
    "drop_rejected": _drop_rejected,
    "drop_one_named": _drop_one_named,
}

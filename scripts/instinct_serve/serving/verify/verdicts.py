"""From answers to a verdict. A `fail` needs a fault that showed twice, and a control that was sound."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from instinct_serve.diagnosis.answers import judge, template_drops_tools, tool_call_parsed
from instinct_serve.files import bundled
from instinct_serve.serving.http import Reply
from instinct_serve.serving.verify.prompts import CHUNKS, words
from instinct_serve.serving.verify.replies import Answer, read
from instinct_serve.serving.verify.results import CheckResult

_BUSY = (429, 503)


@dataclass(frozen=True)
class LongTrial:
    chunk: int
    chunk_is_known: bool
    context: int | None
    tokens: int
    counted: bool  # by the server; otherwise `tokens` is our estimate
    short: tuple[Answer, ...]  # the controls
    far: tuple[Answer, ...]  # the fact at the start of the long prompt
    near: tuple[Answer, ...] = ()  # the fact at its end


@dataclass(frozen=True)
class Contender:
    """One of the concurrent requests: its answer in each round, and alone if it ever went wrong."""

    word: str
    together: tuple[Answer, ...]
    alone: Answer | None = None


def answer(reply: Reply) -> CheckResult:
    said, verdict = read(reply, "Paris"), judge(reply.body)
    if not said.has_text:
        return CheckResult("answer", "inconclusive" if reply.status in _BUSY else "fail", _got(said))
    if verdict.kind == "garbled":
        return CheckResult("answer", "fail", f"A short question got junk: {said.excerpt!r}.", wrong_text=verdict.text)
    if verdict.kind == "right":
        return CheckResult("answer", "pass", "It named the capital of France.", said.tokens)
    how = "was still thinking" if verdict.kind == "unfinished" else f"said {said.excerpt!r}"
    return CheckResult("answer", "inconclusive", f"Asked for the capital of France, it {how}; the text is coherent.")


def long_context(trial: LongTrial) -> CheckResult:
    name, last, chunks = "long_context", trial.far[-1], math.ceil(trial.tokens / trial.chunk)
    size = f"{'' if trial.counted else 'about '}{trial.tokens:,} tokens"
    size += (
        f" ({chunks} prefill chunk{'s' * (chunks > 1)} of {'' if trial.chunk_is_known else 'probably '}{trial.chunk:,})"
    )
    note = f" The context of {trial.context:,} is too short for {CHUNKS} chunks." if trial.context else ""
    note = note if chunks < CHUNKS else ""
    asked = (*trial.far, *trial.near)
    if all(one.kind == "right" for one in trial.far):
        return CheckResult(name, "pass", f"It recalled a fact across {size}.{note}", trial.tokens * trial.counted)
    if not all(one.is_coherent for one in trial.short):
        return CheckResult(name, "inconclusive", f"A short prompt fails too. {_got(trial.short[-1])}")
    if fault := _fault(name, asked, f"at {size}, and not at short context"):
        return fault
    if odd := next((one for one in asked if one.kind not in ("right", "missed")), None):
        return CheckResult(name, "inconclusive", f"Nothing is proved at {size}. {_got(odd)}{note}")
    if trial.short[0].kind != "right":
        return CheckResult(name, "inconclusive", f"It misses the fact at short context too; coherent at {size}.{note}")
    # Distance makes a weak model miss. It does not hide the sentence before the question from one that reads well.
    if len(trial.near) > 1 and all(one.kind == "missed" for one in asked) and _all_right(trial.short):
        detail = f"At {size} it misses even a fact beside the question, and in shorter prompts none: {last.excerpt!r}."
        return CheckResult(name, "fail", detail, wrong_text=last.excerpt)
    detail = f"It missed a fact across {size} in coherent text, as a weak model may: {last.excerpt!r}.{note}"
    return CheckResult(name, "inconclusive", detail, max(one.tokens for one in trial.short))


def concurrent(contenders: Sequence[Contender]) -> CheckResult:
    name, count = "concurrent", len(contenders)
    troubled = [(one, one.alone) for one in contenders if one.alone]
    sound = [one for one, alone in troubled if alone.is_coherent]
    if fault := _fault(name, [said for one in sound for said in one.together], f"among {count} at once, and not alone"):
        return fault
    leaks = [
        said
        for one, alone in troubled
        for said in one.together
        if any(said.mentions(word) and not alone.mentions(word) for word in words() if word != one.word)
    ]
    if len(leaks) > 1:
        detail = f"{len(leaks)} answers held a word that was only in another request: {leaks[0].excerpt!r}."
        return CheckResult(name, "fail", detail, wrong_text=leaks[0].excerpt)
    # A batch changes the rounding, which can tip a weak model's answer either way, but not most of them every time.
    able = [one for one in contenders if not one.alone or one.alone.kind == "right"]
    lost = [one.together[0] for one in able if all(said.kind == "missed" for said in one.together)]
    if 2 * len(lost) > count:
        detail = f"{len(lost)} of {count} requests are right alone, and wrong twice at once: {lost[0].excerpt!r}."
        return CheckResult(name, "fail", detail, wrong_text=lost[0].excerpt)
    if not troubled:
        tokens = max(one.together[0].tokens for one in contenders)
        return CheckResult(name, "pass", f"{count} different requests at once each got their own answer.", tokens)
    wrong = [said for one, _ in troubled for said in one.together if said.kind != "right"]
    worst = next((said for said in wrong if not said.is_coherent), wrong[0])
    weak = sum(alone.kind in ("missed", "garbled") for _, alone in troubled)
    detail = f"{count - len(troubled)} of {count} at once were right{f'; it fails {weak} alone too' if weak else ''}."
    return CheckResult(name, "inconclusive", f"{detail} {_got(worst)}")


def tool_call(plain: Reply, call: Reply) -> CheckResult:
    name, said = "tool_call", read(call, "Paris")
    if call.status == 200 and tool_call_parsed(call.body):
        return CheckResult(name, "pass", "A tool call was made and parsed.")
    if not said.has_text:
        return CheckResult(name, "fail" if said.kind == "error" else "inconclusive", _got(said))
    if template_drops_tools(plain.body, call.body) and not _holds_a_call(said):
        return CheckResult(name, "inconclusive", "The model's chat template leaves the tools out of the prompt.")
    if _holds_a_call(said):
        return CheckResult(name, "fail", f"--tool-call-parser left the model's call as text: {said.excerpt!r}.")
    how = "ran out of tokens before any call" if said.finish == "length" else "made no call that the parser knows"
    return CheckResult(name, "inconclusive", f"The model {how}.")


def streaming(answers: Sequence[Answer], plain: Answer) -> CheckResult:
    name, last = "streaming", answers[-1]
    if plain.is_coherent and (fault := _fault(name, answers, "when streamed, and not in one piece")):
        return fault
    if odd := next((one for one in answers if not one.is_coherent), None):
        return CheckResult(name, "inconclusive", _got(odd))
    if not (last.content or last.thought):
        return CheckResult(name, "inconclusive", "The stream was whole, but held no text.")
    return CheckResult(name, "pass", "An answer came as a stream of events, to its end.")


def structured_output(answers: Sequence[Answer], control: Answer | None) -> CheckResult:
    name, last = "structured_output", answers[-1]
    if all(map(fits_schema, answers)):
        return CheckResult(name, "pass", "The answer was JSON that fits the schema.")
    if len(answers) > 1 and control and control.is_coherent:
        if all(one.kind == "error" for one in answers):
            return CheckResult(name, "fail", f"Only with a schema does the request fail. {_got(last)}")
        if control.kind == "right" and all(one.finish == "stop" and not fits_schema(one) for one in answers):
            return CheckResult(name, "fail", f"The schema was not enforced: {last.excerpt!r}.")
    odd = next(one for one in answers if not fits_schema(one))
    if odd.finish == "length":
        return CheckResult(name, "inconclusive", "The model ran out of tokens before its JSON ended.")
    weak = " It fails the question without a schema too." if control and control.kind != "right" else ""
    return CheckResult(name, "inconclusive", f"{_got(odd)}{weak}")


def image(answers: Sequence[Answer], plain: Answer) -> CheckResult | None:
    """None for a model that takes no images."""
    name, first = "image", answers[0]
    if not first.has_text and re.search(bundled("verify")["takes_no_image"], first.content, re.IGNORECASE):
        return None
    if _all_right(answers):
        return CheckResult(name, "pass", f"It named the colours of {len(answers)} images.")
    if plain.is_coherent and (fault := _fault(name, answers, "with an image, and not with text")):
        return fault
    odd = next(one for one in answers if one.kind != "right")
    return CheckResult(name, "inconclusive", f"It did not name an image's colour. {_got(odd)}")


def fits_schema(said: Answer) -> bool:
    try:
        return json.loads(said.content) in [{"word": word} for word in words()]
    except (ValueError, RecursionError):
        return False


def _fault(name: str, answers: Sequence[Answer], where: str) -> CheckResult | None:
    bad = [one for one in answers if one.kind in ("garbled", "error")]
    if len(bad) < 2:
        return None
    if bad[0].kind == "error":
        return CheckResult(name, "fail", f"The server fails {where}. {_got(bad[0])}")
    return CheckResult(name, "fail", f"Answers are junk {where}: {bad[0].excerpt!r}.", wrong_text=bad[0].excerpt)


def _all_right(answers: Sequence[Answer]) -> bool:
    return all(one.kind == "right" for one in answers)


def _holds_a_call(said: Answer) -> bool:
    """A whole call in a model's own markup. One with broken JSON is the model's fault, not the parser's."""
    markup = re.search(bundled("verify")["tool_markup"], said.content)
    rest = said.content[markup.end() :] if markup and said.finish == "stop" else ""
    try:
        call = json.JSONDecoder().raw_decode(rest, rest.index("{"))[0] if "{" in rest else {}
    except (ValueError, RecursionError):
        return False
    return "get_weather" in rest and ("name" not in call or bool({"arguments", "parameters"} & call.keys()))


def _got(said: Answer) -> str:
    if said.kind == "unfinished":
        return "It was still thinking when it ran out of tokens."
    if said.has_text:
        return f"It said {said.excerpt!r}{', which looks like junk' if said.kind == 'garbled' else ''}."
    return f"The request got {said.excerpt.rstrip('.')}."

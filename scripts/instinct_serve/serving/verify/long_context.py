"""Recall of a planted fact across three prefill chunks, of the size that this endpoint uses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instinct_serve.files import bundled
from instinct_serve.models.settings import settings_from
from instinct_serve.planning.plan import Plan
from instinct_serve.serving.verify import verdicts
from instinct_serve.serving.verify.interview import Interview
from instinct_serve.serving.verify.prompts import Recall, long_tokens, words
from instinct_serve.serving.verify.replies import Answer, read
from instinct_serve.serving.verify.results import CheckResult

_SAMPLE_SENTENCES = 36
_USUAL_SENTENCE_TOKENS = 11
_USUAL_FRAME_TOKENS = 64
_LEAST_TOKENS = 256
_SHORTER_TRIES = (0.9, 0.6)


@dataclass(frozen=True)
class Ruler:
    """A prompt's tokens, as this model's tokenizer and template make them."""

    frame: int = _USUAL_FRAME_TOKENS
    sentence: float = _USUAL_SENTENCE_TOKENS
    counted: bool = False

    def sentences(self, tokens: float) -> int:
        return max(0, int((tokens - self.frame) / self.sentence))

    def tokens(self, sentences: int) -> int:
        return round(self.frame + sentences * self.sentence)


def chunk_size(plan: Plan, logged: Sequence[str], context: int | None) -> tuple[int, bool]:
    """Tokens in a prefill chunk, and whether that is known rather than vLLM's default for such a GPU."""
    settings = settings_from(plan.spec.arguments, None)
    if known := _largest("engine", logged) or settings.max_num_batched_tokens or _largest("scheduler", logged):
        return known, True
    return settings.batch_tokens(plan.placement.hardware.vram_gb, context or 0), False


def long_context(interview: Interview) -> CheckResult:
    server, context, (first, second, third, *_) = interview.server, interview.context, words()
    logged = server.runtime.search_log(
        server.container, "{engine}|{scheduler}".format(**bundled("verify")["chunk_lines"])
    )
    chunk, is_known = chunk_size(server.plan, logged, context)
    tokens = long_tokens(chunk, context, interview.room())
    if tokens < _LEAST_TOKENS:
        return CheckResult("long_context", "inconclusive", f"The context of {context} is too short for a long prompt.")
    short = interview.recall(Recall(first))
    ruler = _ruler(interview, short, min(_SAMPLE_SENTENCES, Ruler().sentences(tokens) // 2))
    for share in (1, *_SHORTER_TRIES):
        prompt = Recall(first, ruler.sentences(tokens * share))
        far = interview.recall(prompt)
        if not (far.kind == "refused" and re.search(r"(?i)context length|too long|max_model_len", far.content)):
            break
    counted = ruler.counted and far.tokens > 0
    size = far.tokens if counted else ruler.tokens(prompt.sentences)
    trial = verdicts.LongTrial(chunk, is_known, context, size, counted, (short,), (far,))
    if far.kind in ("garbled", "error"):
        trial = replace(trial, far=(far, interview.recall(replace(prompt, word=second))))
    elif (short.kind, far.kind) == ("right", "missed"):
        trial = _after_a_miss(interview, trial, prompt, ruler.sentences(min(chunk, size // 2) * 0.9), (second, third))
    return verdicts.long_context(trial)


def _after_a_miss(
    interview: Interview, trial: verdicts.LongTrial, prompt: Recall, in_one_chunk: int, others: Sequence[str]
) -> verdicts.LongTrial:
    """Tell a weak model from a broken one. It ends at the first sign of a weak one, as long prompts are costly."""
    for word in others:
        control = interview.recall(Recall(word, in_one_chunk))
        if control.kind != "right":
            break
        near = interview.recall(replace(prompt, word=word, near=True))
        trial = replace(trial, short=(*trial.short, control), near=(*trial.near, near))
        if near.kind not in ("missed", "garbled", "error"):
            break
    return trial


def _largest(source: str, logged: Sequence[str]) -> int:
    found = re.findall(bundled("verify")["chunk_lines"][source], "\n".join(logged))
    return max(map(int, re.findall(r"\d+", " ".join(found))), default=0)


def _ruler(interview: Interview, short: Answer, sentences: int) -> Ruler:
    word = words()[0]
    sample = read(interview.send(interview.body(Recall(word, sentences), max_tokens=1)), word)
    if not (short.tokens and sample.tokens > short.tokens + sentences > short.tokens):
        return Ruler()
    return Ruler(short.tokens, (sample.tokens - short.tokens) / sentences, counted=True)

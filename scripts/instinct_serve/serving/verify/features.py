"""The checks that need only short prompts."""

from instinct_serve.arguments import is_on, value_of
from instinct_serve.diagnosis.answers import question, template_drops_tools, tool_call_parsed, tool_question
from instinct_serve.files import bundled
from instinct_serve.serving.http import Reply
from instinct_serve.serving.verify import verdicts
from instinct_serve.serving.verify.interview import REQUEST_SECONDS, Interview
from instinct_serve.serving.verify.prompts import Recall, colour_question, word_format, words
from instinct_serve.serving.verify.replies import Answer, read, read_stream
from instinct_serve.serving.verify.results import CheckResult

_TOOL_TOKENS = 256
_MOST_STEP = 4
_CONTEXT_FOR_A_STEP = 256


def concurrent(interview: Interview) -> CheckResult:
    if value_of(interview.server.plan.spec.arguments, "--max-num-seqs") == "1":
        return CheckResult("concurrent", "inconclusive", "With --max-num-seqs 1, no two requests run at once.")
    # Prompts of different lengths put prefill and decode into one batch.
    step = min(_MOST_STEP, (interview.context or _CONTEXT_FOR_A_STEP) // _CONTEXT_FOR_A_STEP)
    prompts = [Recall(word, number * step, near=True) for number, word in enumerate(words())]
    rounds = [interview.recall_together(prompts)]
    if any(said.kind in ("missed", "garbled", "error") for said in rounds[0]):
        rounds.append(interview.recall_together(prompts))
    contenders = []
    for prompt, *together in zip(prompts, *rounds, strict=True):
        wrong = next((said for said in together if said.kind != "right"), None)
        # Neither is evidence of a fault, and each would take minutes to see again.
        alone = interview.recall(prompt) if wrong and wrong.kind not in ("silent", "unfinished") else wrong
        contenders.append(verdicts.Contender(prompt.word, tuple(together), alone))
    return verdicts.concurrent(contenders)


def tool_call(interview: Interview) -> CheckResult:
    spec = interview.server.plan.spec
    if not interview.chat:
        return CheckResult("tool_call", "inconclusive", "The model does not chat, so it takes no tools.")
    # A launch known only by its labels has no arguments to go by.
    if spec.image and not is_on(spec.arguments, "--enable-auto-tool-choice"):
        return CheckResult("tool_call", "inconclusive", "Tool calling is off: there is no --enable-auto-tool-choice.")
    room = max(interview.room(), min(_TOOL_TOKENS, interview.room(thinking=True)))
    call = call_tool(interview, room, REQUEST_SECONDS)
    said = read(call, "Paris")
    if said.kind == "error" or (said.thinks and said.finish == "length" and room < interview.room(thinking=True)):
        call = call_tool(interview, interview.room(thinking=True), REQUEST_SECONDS)
    return verdicts.tool_call(interview.first, call)


def call_tool(interview: Interview, room: int, seconds: float) -> Reply:
    # A model that is never shown the tool only rambles, and one token is enough to learn the prompt's size.
    call = interview.send(tool_question(interview.served, max_tokens=1)[1], seconds)
    if call.status != 200 or tool_call_parsed(call.body) or template_drops_tools(interview.first.body, call.body):
        return call
    return interview.send(tool_question(interview.served, room)[1], seconds)


def streaming(interview: Interview, room: int | None = None, seconds: float = REQUEST_SECONDS) -> CheckResult:
    _, body = question(interview.served, interview.chat, interview.context)
    body |= {"stream": True, "max_tokens": room or interview.room()}
    answers: list[Answer] = []
    while len(answers) < 2 and all(said.kind in ("garbled", "error") for said in answers):
        answers.append(read_stream(interview.send(body, seconds), "Paris"))
    return verdicts.streaming(answers, interview.plain)


def structured_output(interview: Interview) -> CheckResult:
    first, second = map(Recall, words()[:2])
    answers, control = [_in_json(interview, first)], None
    if not verdicts.fits_schema(answers[0]) and answers[0].kind not in ("refused", "silent"):
        control = interview.recall(first)
        answers.append(_in_json(interview, second))
    return verdicts.structured_output(answers, control)


def image(interview: Interview) -> CheckResult | None:
    if not interview.chat:
        return None
    answers: list[Answer] = []
    for colour in bundled("verify")["colours"]:
        answers.append(interview.ask(colour_question(colour), colour))
        if answers[0].kind in ("refused", "silent"):
            break
    return verdicts.image(answers, interview.plain)


def _in_json(interview: Interview, prompt: Recall) -> Answer:
    return interview.ask(prompt, prompt.word, response_format=word_format())

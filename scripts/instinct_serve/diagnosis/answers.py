"""Ready means right: a question with a known answer, and a judge for what comes back."""

import itertools
import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

from instinct_serve.diagnosis.logtext import shown

_CHAT_PATH = "/v1/chat/completions"
_CHAT_TOKENS = 512
_COMPLETION_TOKENS = 32
_TOOL_TOKENS = 256
# No template states our tool in fewer tokens.
_LEAST_TOOL_TOKENS = 15
# A chat template may add a long system prompt, so in a context this short vLLM is left to work out the room.
_SHORT_CONTEXT = 2048
_LONGEST_JUDGED = 20_000
_TOOL = "get_weather"
_PARIS = re.compile(
    r"(?<![a-z])(?:par[ií]s(?![a-z])|parigi|parijs|pary[żz]|pariisi|paříž)|巴黎|パリ|파리|париж|παρίσι|باريس|पेरिस",
    re.IGNORECASE,
)
_THOUGHT_START = re.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|channel\|>analysis")
_THOUGHT_END = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|channel\|>final|assistantfinal")
_RULED_LINE = re.compile(r"[-=*_#~|:─ ]{4,}")
_STUTTER = re.compile(r"(.{1,20}?)\1{7,}", re.DOTALL)
_LOOP = re.compile(r"(.{12,200}?)\1{3,}", re.DOTALL)
_SPLICED_WORD = re.compile(r"[a-z]{2}[A-Z]|\w_\w|[a-z][.(){};$\\]+[A-Za-z]{2}")
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "FULLWIDTH")

Request = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Verdict:
    """`wrong` is coherent but not the known answer; `unfinished` ran out of tokens while thinking."""

    kind: Literal["right", "wrong", "garbled", "unfinished"]
    text: str


def question(served_name: str, chat: bool, max_model_len: int | None = None) -> Request:
    """The path and the JSON body. Without `chat` it is a text for a base model to continue."""
    body: dict[str, Any] = {"model": served_name, "temperature": 0}
    if not chat:
        prompt = "The capital of Italy is Rome. The capital of France is"
        room = _COMPLETION_TOKENS if max_model_len is None else max(1, min(_COMPLETION_TOKENS, max_model_len - 20))
        return "/v1/completions", {**body, "prompt": prompt, "max_tokens": room}
    body["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
    if max_model_len is None or max_model_len > _SHORT_CONTEXT:
        body["max_tokens"] = _CHAT_TOKENS
    return _CHAT_PATH, body


def lacks_chat_template(status: int, body_text: str) -> bool:
    """Whether a chat request failed only because this is a base model."""
    missing = r"must provide a chat template|chat.template (?:is not set|is not defined)|no chat.template"
    return status >= 400 and re.search(missing, body_text, re.IGNORECASE) is not None


def judge(body_text: str) -> Verdict:
    """Judge the body of a 200 response to `question`."""
    choice = _first_choice(body_text)
    if not choice:
        return Verdict("garbled", shown(body_text, 200))
    thought, answer = _thought_and_answer(choice)
    text = shown(answer or thought, 200)
    if _is_garbled(answer):
        return Verdict("garbled", text)
    if _is_garbled(thought) or not text:
        return Verdict("garbled", shown(thought, 200))
    if not answer and choice.get("finish_reason") == "length":
        return Verdict("unfinished", text)
    return Verdict("right" if _PARIS.search(answer or thought) else "wrong", text)


def judge_adapter(body_text: str) -> Verdict:
    """An adapter may be trained to answer in digits or code, so only one character over and over is a fault."""
    verdict = judge(body_text)
    is_stuck = not _first_choice(body_text) or re.fullmatch(r"(.)\1{7,}\W*", verdict.text) is not None
    return Verdict("wrong", verdict.text) if verdict.kind == "garbled" and not is_stuck else verdict


def tool_question(served_name: str, max_tokens: int = _TOOL_TOKENS) -> Request:
    """The choice is left to the model: a forced call would bypass the parser that is being tried."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": _TOOL, "description": "Get the current weather in a city.", "parameters": parameters}
    return _CHAT_PATH, {
        "model": served_name,
        "messages": [{"role": "user", "content": f"Call {_TOOL} for Paris now."}],
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": "auto",
        "temperature": 0,
        "max_tokens": max_tokens,
    }


def tool_call_parsed(body_text: str) -> bool:
    try:
        call = _first_choice(body_text)["message"]["tool_calls"][0]["function"]
        return call["name"] == _TOOL and isinstance(json.loads(call["arguments"]), dict)
    except (LookupError, TypeError, ValueError, RecursionError):
        return False


def template_drops_tools(plain_body: str, tool_body: str) -> bool:
    """Given the replies to `question` and `tool_question`: whether the tool never reached the prompt."""
    try:
        plain, with_tool = (json.loads(body)["usage"]["prompt_tokens"] for body in (plain_body, tool_body))
        return bool(with_tool - plain < _LEAST_TOOL_TOKENS)
    except (LookupError, TypeError, ValueError, RecursionError):
        return False


def _first_choice(body_text: str) -> dict[str, Any]:
    try:
        choice = json.loads(body_text)["choices"][0]
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}
    return choice if isinstance(choice, dict) else {}


def _thought_and_answer(choice: dict[str, Any]) -> tuple[str, str]:
    message = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
    thought = _text(message.get("reasoning") or message.get("reasoning_content"))
    # With no reasoning parser the thought is in the content, and the template may hold its opening tag.
    *closed, rest = _THOUGHT_END.split(_text(message.get("content")))
    answer, *unclosed = _THOUGHT_START.split(rest)
    return _THOUGHT_START.sub("", " ".join([thought, *closed, *unclosed])).strip(), answer.strip()


def _text(content: object) -> str:
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content[:_LONGEST_JUDGED] if isinstance(content, str) else ""


def _is_garbled(text: str) -> bool:
    if not text:
        return False
    prose = " ".join(_RULED_LINE.sub(" ", text).split())
    if not any(character.isalpha() for character in prose):
        return True
    stutters = any(len(match[0]) >= 16 for match in _STUTTER.finditer(prose + " "))
    # Small and base models repeat whole sentences when sampled greedily, but they answer first.
    loops = not _PARIS.search(prose) and _LOOP.search(prose) is not None
    return stutters or loops or _decays(prose) or _is_junk(prose)


def _decays(prose: str) -> bool:
    """Whether the text ends in digits or punctuation where words should be."""
    end = prose.replace(" ", "")[-40:]
    return len(end) >= 24 and sum(unicodedata.category(character)[0] in "LM" for character in end) < 0.2 * len(end)


def _is_junk(prose: str) -> bool:
    """Random tokens: broken characters, many scripts at once, or fragments of code spliced together."""
    broken = sum(character == "\ufffd" or unicodedata.category(character) in ("Cc", "Co") for character in prose)
    scripts = [script for script, _ in itertools.groupby(_script(letter) for letter in prose if letter.isalpha())]
    words = prose.split()
    spliced = sum(bool(_SPLICED_WORD.search(word)) and "://" not in word for word in words)
    if broken >= 3:
        return True
    if _PARIS.search(prose[:200]):
        return len(set(scripts)) >= 4 and len(scripts) >= 16
    return (len(set(scripts)) >= 3 and len(scripts) >= 6) or (spliced >= 4 and spliced > 0.2 * len(words))


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "").partition(" ")[0]
    return "CJK" if name in _EAST_ASIAN else name

"""Follow a script from statement to statement, as far as its text alone decides what happens."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from instinct_serve.importing import conditions
from instinct_serve.importing.conditions import Status
from instinct_serve.importing.found import Finding, Invocation, located, refusal
from instinct_serve.importing.programs import Programs
from instinct_serve.importing.reading import Reading, key_of
from instinct_serve.importing.scope import Scope, Value
from instinct_serve.importing.syntax import Node, line_of, statements
from instinct_serve.importing.unknowns import is_known, unknown
from instinct_serve.importing.words import Expander, whole

Branch = Callable[[Scope], Status]
_COST_OF_PARSING = 100
_ENVIRONMENTS = re.compile(r"(^|/)(activate|conda\.sh)$")


class _Leave(Exception):
    def __init__(self, how: str, status: Status = None) -> None:
        self.how, self.status = how, status


class Script:
    def __init__(self, reading: Reading, is_pasted: bool = False, place: str = "") -> None:
        self._reading = reading
        self.programs = Programs(reading, self.run_text, is_pasted, place)
        self._functions: dict[str, Node] = {}
        self._aliases: dict[str, str] = {}
        self._locals: list[dict[str, Value | None]] = []
        self._left: list[Scope] = []  # of branches that may have left their function or loop
        self._instead: list[Invocation] = []  # of a branch that may have ended the script
        self._depth = 0

    def run_text(self, text: str, scope: Scope, place: str = "") -> Status:
        """As a shell of its own."""
        return self._contained(partial(self._text, text, place), scope)

    def _text(self, text: str, place: str, scope: Scope) -> Status:
        self._reading.step(_COST_OF_PARSING)
        nodes = statements(text, place)
        self._depth += bool(place)
        try:
            return self._block(nodes, scope)
        finally:
            self._depth -= bool(place)

    def _contained(self, branch: Branch, scope: Scope) -> Status:
        try:
            return branch(scope)
        except _Leave as leave:
            return leave.status

    def _block(self, nodes: Sequence[Node], scope: Scope) -> Status:
        status: Status = True
        for node in nodes:
            status = self._statement(node, scope)
        return status

    def _words(self, scope: Scope) -> Expander:
        return Expander(scope, self._output_of, self._reading.assumed)

    def _output_of(self, nodes: list[Node], scope: Scope) -> str:
        inner = replace(scope.copy(), output=[])
        self._contained(partial(self._block, nodes), inner)
        return "".join(inner.output)

    def _statement(self, node: Node, scope: Scope, stdin: str | None = None) -> Status:
        self._reading.step()
        if not self._depth and not self.programs.is_placed:
            self.programs.place = f"line {line_of(node)}"
        words, saved, target = self._words(scope), scope.output, None
        for redirect in node.get("Redirs", ()):
            sign = redirect["Op"]
            if sign in ("<<", "<<-"):
                stdin = _here_document(redirect, words)
            elif sign == "<<<":
                stdin = words.text(redirect["Word"]) + "\n"
            elif sign == "<":
                stdin = self._reading.file(words.text(redirect["Word"]), scope.folder, scope.container)
            elif sign in (">", ">>", "&>") and redirect.get("N", {}).get("Value", "1") == "1":
                target = sign, key_of(words.text(redirect["Word"]), scope.folder, scope.container)
        scope.output = [] if target else saved
        try:
            run = partial(self._command, node.get("Cmd", {}), stdin)
            status = self._contained(run, scope.copy()) if node.get("Background") else run(scope)
        finally:
            if target:
                before = self._reading.written.get(target[1], "") * (target[0] == ">>")
                self._reading.written[target[1]] = before + "".join(scope.output)
                self._reading.step(len(self._reading.written[target[1]]) // 1000)
            scope.output = saved
        return conditions.negated(status) if node.get("Negated") else status

    def _command(self, node: Node, stdin: str | None, scope: Scope) -> Status:
        match node.get("Type"):
            case "CallExpr":
                return self._call(node, stdin, scope)
            case "DeclClause":
                self._declare(node, scope)
            case "BinaryCmd":
                return self._binary(node, stdin, scope)
            case "Block":
                return self._block(node.get("Stmts", ()), scope)
            case "Subshell":
                return self._contained(partial(self._block, node.get("Stmts", ())), scope.copy())
            case "TimeClause":
                return self._statement(node.get("Stmt", {}), scope)
            case "IfClause":
                return self._if(node, scope)
            case "CaseClause":
                return self._case(self._words(scope).text(node["Word"]), node.get("Items", []), scope)
            case "ForClause" | "WhileClause":
                self._until_left(partial(self._loop, node), scope, "break")
            case "FuncDecl":
                self._functions[node.get("Name", {}).get("Value", "")] = node["Body"]
            case "TestClause":
                return conditions.of_clause(node["X"], self._words(scope))
            case "ArithmCmd" | "LetClause":
                numbers = [self._words(scope).number(one) for one in node.get("Exprs") or [node.get("X")]]
                return None if numbers[-1] is None else bool(numbers[-1])
            case None:
                pass
            case kind:
                self._reading.unread.append(Finding(kind, f"This construct, at {self.programs.place}, is not read."))
        return True

    def _binary(self, node: Node, stdin: str | None, scope: Scope) -> Status:
        sign = node["Op"]
        if sign in ("|", "|&"):
            left = replace(scope.copy(), output=[])
            self._contained(lambda inner: self._statement(node["X"], inner, stdin), left)
            return self._contained(lambda inner: self._statement(node["Y"], inner, "".join(left.output)), scope.copy())
        chain = [node["Y"]]
        while node["X"].get("Cmd", {}).get("Op") == sign and not node["X"].keys() & {"Redirs", "Negated"}:
            node = node["X"]["Cmd"]
            chain.append(node["Y"])
        return self._chain([node["X"], *reversed(chain)], sign, scope)

    def _chain(self, nodes: Sequence[Node], sign: str, scope: Scope) -> Status:
        """Each command of `a && b && c` sees all that those before it did, however they may have ended."""
        first = self._statement(nodes[0], scope)
        if len(nodes) == 1:
            return first
        goes_on = first if sign == "&&" else conditions.negated(first)
        rest = self._either(goes_on, partial(self._chain, nodes[1:], sign), lambda _: first, scope)
        return conditions.combined(sign, first, rest)

    def _if(self, node: Node, scope: Scope) -> Status:
        status = self._block(node.get("Cond", ()), scope)
        otherwise: Branch = partial(self._if, node["Else"]) if "Else" in node else lambda _: True
        return self._either(status, partial(self._block, node.get("Then", ())), otherwise, scope)

    def _case(self, text: str, items: list[Node], scope: Scope) -> Status:
        if not items:
            return True
        if items[0].get("Op", ";;") != ";;":
            raise refusal(f"The `case` at {self.programs.place} falls through.", "Import the branch that you use.")
        status: Status = False
        for pattern in items[0]["Patterns"]:
            status = conditions.combined("||", status, conditions.matches(text, self._words(scope).pattern(pattern)))
        body = partial(self._block, items[0].get("Stmts", ()))
        return self._either(status, body, partial(self._case, text, items[1:]), scope)

    def _either(self, status: Status, then: Branch, otherwise: Branch, scope: Scope) -> Status:
        if status is None:
            return self._one_of([then, otherwise], scope)
        try:
            return (then if status else otherwise)(scope)
        except _Leave as leave:
            # A guard against a missing value. Reading on lets the refusal name that value.
            if leave.how == "exit" and leave.status is False and not self._reading.servers:
                return None
            raise

    def _one_of(self, branches: Sequence[Branch], scope: Scope) -> Status:
        reading, place = self._reading, self.programs.place
        before, files = list(reading.servers), dict(reading.written)
        outcomes, started, written, leaves = [], [], [], []
        for branch in branches:
            inner, reading.servers, reading.written = replace(scope.copy(), output=[]), list(before), dict(files)
            reading.step(len(scope.values) // 100)
            try:
                branch(inner)
                outcomes.append(inner)
                written.append(reading.written)
            except _Leave as leave:
                leaves.append(leave)
                self._left += [inner] * (leave.how != "exit")
                self._instead += reading.servers[len(before) :]
            started.append(reading.servers[len(before) :])
            scope.output += [unknown("output", "a_branch")] * bool(inner.output)
        chosen = next(filter(None, started), [])
        if any(servers and servers != chosen for servers in started):
            raise _undecided(place)
        reading.servers = before + chosen
        if not outcomes:
            scope.become([inner])
            raise leaves[-1]
        names = {name for one in written for name in one}
        differing = {name for name in names if len({one.get(name) for one in written}) > 1}
        reading.written = written[0] | dict.fromkeys(differing, unknown("output", "a_branch"))
        scope.become(outcomes)
        return None

    def _until_left(self, body: Branch, scope: Scope, how: str) -> Status:
        earlier, self._left = self._left, []
        try:
            status = body(scope)
        except _Leave as leave:
            if leave.how != how:
                raise
            status = leave.status
        finally:
            left, self._left = self._left, earlier
            if left:
                scope.become([scope.copy(), *left])
                # What left a loop may have left its function too.
                self._left += left * (how != "return")
        return None if left else status

    def _loop(self, node: Node, scope: Scope) -> Status:
        def once(inner: Scope) -> Status:
            return self._until_left(partial(self._block, node.get("Do", ())), inner, "continue")

        loop = node.get("Loop", {})
        if loop.get("Type") == "WordIter":
            name = loop["Name"]["Value"]
            given = self._words(scope).fields(loop.get("Items", ())) if "InPos" in loop else scope.arguments or ()
            for item in given:
                scope.values[name] = item
                self._reading.step()
                once(scope)
            return True
        self._words(scope).number(loop.get("Init"))
        for _ in range(0 if loop else 16):
            status = self._block(node.get("Cond", ()), scope)
            if status is not None and status == bool(node.get("Until")):
                return True
            if status is None or len(node.get("Cond", ())) != 1 or "true" in str(node["Cond"]):
                break
            once(scope)
        # An unknown number of rounds: the first shows which variables change, and the second runs without them.
        servers, instead = list(self._reading.servers), list(self._instead)
        self._one_of([once, lambda _: True], scope)
        self._reading.servers, self._instead = servers, instead
        return self._one_of([once, lambda _: True], scope)

    def _assign(self, node: Node, scope: Scope) -> None:
        name, words = node["Name"]["Value"], self._words(scope)
        old = scope.values.get(name, ())
        value: Value
        if "Array" in node:
            items = node["Array"].get("Elems", ())
            is_plain = not any("Index" in item for item in items)
            value = tuple(words.fields(item["Value"] for item in items)) if is_plain else unknown("syntax", name)
            if node.get("Append"):
                value = (*([old] if isinstance(old, str) else old), *([value] if isinstance(value, str) else value))
        elif "Index" in node or (node.get("Append") and old and not isinstance(old, str)):
            value = unknown("syntax", name)
        else:
            value = ("".join(old) if node.get("Append") else "") + words.text(node.get("Value"))
        self._set(name, value, scope)

    def _set(self, name: str, value: Value, scope: Scope) -> None:
        self._reading.step(len(value) // 1000)
        scope.values[name] = value
        scope.exported |= {name} if scope.exports_all else set()
        self._reading.secrets.see(name, value if isinstance(value, str) else "\n".join(value))

    def _declare(self, node: Node, scope: Scope) -> None:
        variant, flags = node["Variant"]["Value"], ""
        for argument in node.get("Args", ()):
            is_named = "Name" in argument
            for word in [argument["Name"]["Value"]] if is_named else self._words(scope).fields([argument["Value"]]):
                name, has_value, value = word.partition("=")
                if word.startswith("-"):
                    flags += word
                    continue
                if not name.isidentifier():
                    why = f"The variables that it sets at {self.programs.place} cannot be read, and are missing here."
                    self._reading.notes.append(Finding(variant, why))
                    continue
                if self._locals and variant in ("local", "declare", "typeset") and "g" not in flags:
                    self._locals[-1].setdefault(name, scope.values.get(name))
                    if argument.get("Naked") and not has_value:
                        scope.values[name] = () if "a" in flags else ""
                if not argument.get("Naked"):
                    self._assign(argument, scope)
                elif has_value:
                    self._set(name, value, scope)
                if variant == "export" and "n" in flags:
                    scope.exported.discard(name)
                elif set(flags) & set("Anilu") and not ("i" in flags and whole(str(scope.values.get(name)))):
                    scope.values[name] = unknown("syntax", name)
                if "x" in flags or (variant == "export" and "n" not in flags):
                    scope.exported.add(name)

    def _call(self, node: Node, stdin: str | None, scope: Scope) -> Status:
        argv = self._words(scope).fields(node.get("Args", ()))
        inner = scope.copy() if argv and "Assigns" in node else scope
        for assignment in node.get("Assigns", ()):
            self._assign(assignment, inner)
            inner.exported |= {assignment["Name"]["Value"]} if argv else set()
        if not argv:
            return (
                True
                if all(is_known(str(scope.values[one["Name"]["Value"]])) for one in node.get("Assigns", ()))
                else None
            )
        if argv[0] in self._aliases:
            self._reading.step(_COST_OF_PARSING)
            meant = statements(self._aliases[argv[0]], "an alias")
            if len(meant) == 1 and meant[0].get("Cmd", {}).get("Type") == "CallExpr":
                argv[:1] = self._words(scope).fields(meant[0]["Cmd"].get("Args", ())) or [":"]
        if argv[0] in self._functions:
            return self._function(self._functions[argv[0]], argv[1:], inner)
        if (status := self._builtin(argv[0], argv[1:], inner if argv[0] == "eval" else scope)) is not NotImplemented:
            return status
        count = len(self._reading.servers)
        status = self.programs.run(argv, inner, stdin)
        started = self._reading.servers[count:]
        if started and self._instead:
            if any(server not in self._instead for server in started):
                raise _undecided(self.programs.place)
            del self._reading.servers[count:]
        if started and argv[0] == "exec":
            raise _Leave("exit")
        return status

    def _function(self, body: Node, arguments: Sequence[str], scope: Scope) -> Status:
        outer, scope.arguments = scope.arguments, tuple(arguments)
        self._locals.append({})
        try:
            return self._until_left(partial(self._statement, body), scope, "return")
        finally:
            scope.arguments = outer
            for name, value in self._locals.pop().items():
                scope.values.pop(name, None)
                scope.values |= {} if value is None else {name: value}

    def _builtin(self, name: str, words: list[str], scope: Scope) -> Status:
        """NotImplemented for a command that leaves the shell's own state alone."""
        operands = [word for word in words if not word.startswith("-")]
        match name:
            case "exit" | "return" | "break" | "continue":
                code = whole(words[0]) if words else None
                raise _Leave(name, None if code is None else code == 0)
            case "[" | "test":
                return conditions.of_words(words[:-1] if name == "[" else words, self._words(scope))
            case "false" | "getopts":
                return False
            case "cd" | "pushd":
                scope.folder = located(operands[0], scope.folder) if operands else scope.home
            case "popd":
                scope.folder = unknown("varies", "PWD")
            case "unset":
                scope.values = {key: value for key, value in scope.values.items() if key not in operands}
                scope.exported -= set(operands)
            case "read" | "mapfile" | "readarray" | "printf" if name != "printf" or "-v" in words:
                scope.values |= {word: unknown("varies", word) for word in operands if word.isidentifier()}
                return None
            case "shift":
                scope.arguments = scope.arguments and scope.arguments[whole("".join(words[:1])) or 1 :]
            case "set":
                _set_options(words, scope)
            case "alias":
                self._aliases |= dict(word.partition("=")[::2] for word in words)
            case "eval" if is_known("".join(words)[:1]):
                return self._text(" ".join(words), "an `eval`", scope)
            case "source" | "." if words:
                self._source(words[0], scope)
            case _:
                return True if name in (":", "true") else NotImplemented
        return True

    def _source(self, path: str, scope: Scope) -> None:
        name = posixpath.basename(path)[:80]
        if _ENVIRONMENTS.search(path):
            return
        if (text := self._reading.file(path, scope.folder, scope.container)) is not None:
            self._until_left(partial(self._text, text, name or "a file"), scope, "return")
            return
        why = f"{name} is not beside the input, so what it sets or runs is missing here."
        self._reading.notes.append(Finding("source", why))


def _set_options(words: Sequence[str], scope: Scope) -> None:
    for at, word in enumerate(words):
        if word == "--":
            scope.arguments = tuple(words[at + 1 :])
            return
        if re.fullmatch(r"[-+][a-zA-Z]+", word) and ("a" in word or list(words[at + 1 : at + 2]) == ["allexport"]):
            scope.exports_all = word[0] == "-"


def _here_document(redirect: Node, words: Expander) -> str:
    is_literal = any(part["Type"] != "Lit" or "\\" in part["Value"] for part in redirect["Word"]["Parts"])
    parts = redirect.get("Hdoc", {}).get("Parts", ())
    text = "".join(part.get("Value", "") for part in parts) if is_literal else words.document(redirect.get("Hdoc"))
    return re.sub(r"(?m)^\t+", "", text) if redirect["Op"] == "<<-" else text


def _undecided(place: str) -> Exception:
    message = f"Which server starts depends on a test near {place} that only running the script would decide."
    return refusal(message, "Import the branch that you use, or give the variable that it tests with --set NAME=VALUE.")

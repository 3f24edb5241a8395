"""The entry points: read the arguments, run one command, print one result."""

import gc
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from instinct_serve import invocation, progress
from instinct_serve.cli.parser import COMMANDS, Parser, check_words, overview, split_off_format
from instinct_serve.errors import Refusal, exit_code

EXIT_INTERRUPTED = 130


def for_people() -> NoReturn:
    """`instinct-serve`."""
    _main(sys.argv[1:], "text")


def for_programs(command: str) -> NoReturn:
    """A script in scripts/: serve.py, or with `command` one that is that command alone."""
    _main([command, *sys.argv[1:]] if command else sys.argv[1:], "json")


def _main(argv: Sequence[str], default_format: str) -> NoReturn:
    # Imports make many objects and no garbage. Collecting among them costs a fifth of a short command's time.
    gc.set_threshold(100_000)
    from instinct_serve.cli.reporter import reporter_for

    _prepare_streams()
    chosen, argv = split_off_format(argv)
    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    as_text = (chosen or default_format) == "text"
    reporter = reporter_for(as_text)
    progress.listen(reporter)
    result = _result_of(argv, as_text)
    reporter.close()
    code = EXIT_INTERRUPTED if result.get("error", {}).get("code") == "interrupted" else exit_code(result)
    code = result.get("client_exit_code", code)
    try:
        _print(result, argv[0] if argv else "", as_text)
    except OSError as error:
        # Python would try stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"The result cannot be written: {error.strerror}.")
    gc.freeze()
    sys.exit(code)


def _prepare_streams() -> None:
    """A stream that was closed is None, and `print` would then send progress to stdout."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name) or open(os.devnull, mode)  # noqa: SIM115
        setattr(sys, name, stream)
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _result_of(argv: Sequence[str], as_text: bool) -> dict[str, Any]:
    try:
        check_words(argv)
        name = argv[0] if argv and argv[0] in COMMANDS else overview(argv)
        module = importlib.import_module(f"instinct_serve.cli.commands.{COMMANDS[name].module}")
        parser = Parser(name, module.EXAMPLES)
        module.add_arguments(parser)
        options = parser.read(argv[1:])
        options.as_text = as_text
        result: dict[str, Any] = module.run(options)
    except Refusal as refusal:
        if flags := refusal.known.get("add_flags"):
            from instinct_serve.cli.options import with_flags

            refusal.known |= {"next": invocation.command(*with_flags(argv, flags))} if "--plan" not in argv else {}
        return refusal.to_json()
    except KeyboardInterrupt:
        fix = f"A launch that had begun goes on; see it with: {invocation.command('status')}"
        return Refusal("interrupted", "Interrupted.", fix).to_json()
    except Exception as error:
        if os.environ.get("INSTINCT_DEBUG"):
            raise
        from instinct_serve.diagnosis.logtext import shown

        fix = "This is a fault in the tool. Run the command with INSTINCT_DEBUG=1 and report the traceback."
        return Refusal("internal_error", shown(f"{type(error).__name__}: {error}"), fix).to_json()
    return result


def _print(result: dict[str, Any], command: str, as_text: bool) -> None:
    if as_text:
        from instinct_serve.cli.text import print_result

        print_result(result, COMMANDS[command].module if command in COMMANDS else None)
        sys.stdout.flush()
    else:
        print(json.dumps(result), flush=True)

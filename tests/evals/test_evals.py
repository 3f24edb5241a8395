"""The evaluation prompts, which are model-labelled, stay in step with the product. Running them takes an agent."""

import json
from pathlib import Path

from instinct_serve.cli.parser import COMMANDS, JOBS

CASES = json.loads(Path(__file__).with_name("evals.json").read_text())["evaluations"]


def test_there_are_distinct_cases_of_both_kinds():
    assert len({case["id"] for case in CASES}) == len({case["prompt"] for case in CASES}) == len(CASES)
    triggers = [case["skill_should_trigger"] for case in CASES]
    assert triggers.count(True) >= 10 <= triggers.count(False)


def test_each_job_has_a_case_with_a_real_command():
    used = {text.removeprefix("serve.py ") for case in CASES for text in case.get("logs_contain", ())}
    assert used <= COMMANDS.keys()
    assert [job for job, commands in JOBS.items() if not used & commands.keys()] == [
        "Look after the host",
        "Set up this tool",
    ]

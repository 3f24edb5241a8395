"""Check each host against what a plan needs of it."""

from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.hardware import GIB
from instinct_serve.hosts.checks import validate
from instinct_serve.hosts.findings import Finding, Needs, Report
from instinct_serve.hosts.images import has_image, names_registry, other_build
from instinct_serve.models.names import is_folder
from instinct_serve.planning.companions import absent_companions, companions_of
from instinct_serve.planning.facts import Facts, HostFacts
from instinct_serve.planning.host_files import lost_files
from instinct_serve.planning.plan import Plan
from instinct_serve.planning.runtime_rules import other_version


def readiness(plan: Plan, facts: Facts) -> Report:
    """In a group each finding names its host. --force makes warnings of errors, unless nothing can run at all."""
    errors, warnings = list[Finding](), list[Finding]()
    checkpoint = facts.checkpoint_if_readable(plan.spec.model)
    for one in facts.hosts:
        held = one.files_held.get(plan.spec.model, ())
        download = sum(size for name, size in one.missing_files(checkpoint) if name not in held)
        download += sum(size for files in absent_companions(plan.spec, facts, one).values() for _, size in files)
        # A token matters only for what is gated or could not be read.
        token_is_settled = facts.has_token or (checkpoint is not None and not checkpoint.gated)
        report = validate(one.host, Needs(plan.spec.image, download / GIB, token_is_settled))
        where = f"{one.host.label}: " if plan.is_group else ""
        errors += [
            replace(finding, message=where + finding.message)
            for finding in (*report.errors, *other_version(plan, one.host))
        ]
        warnings += [replace(finding, message=where + finding.message) for finding in report.warnings]
    errors += lost_files(plan.spec, facts)
    errors += filter(None, [other_build([one.host for one in facts.hosts], plan.spec.image)])
    if plan.placement.force and all(one.host.engine.state == "running" for one in facts.hosts):
        return Report((), (*errors, *warnings))
    return Report(tuple(errors), tuple(warnings))


def refuse_download_offline(plan: Plan, facts: HostFacts) -> None:
    spec = plan.spec
    lacks_image = plan.nodes[0].lacks_image if plan.nodes[0].batch else not has_image(facts.host, spec.image)
    if lacks_image and not names_registry(spec.image):
        missing = f"the image {spec.image}"
    elif not is_folder(spec.model) and spec.model not in facts.checkpoints:
        missing = f"the weights of {spec.model}"
    elif absent := [one for one in companions_of(spec) if not is_folder(one.model) and one not in facts.companions]:
        missing = f"the {absent[0].kind} {absent[0].model}"
    else:
        return
    message = f"{facts.host.label} lacks {missing}, and --offline forbids the download."
    raise Refusal("download_failed", message, fix="Leave out --offline, or copy it to the host first.")

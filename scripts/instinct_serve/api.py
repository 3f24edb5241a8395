"""The Python API. Every command is a call to it."""

from __future__ import annotations

import builtins
import copy
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from instinct_serve import invocation, packages
from instinct_serve.errors import Refusal
from instinct_serve.hosts.connect import Connections
from instinct_serve.hosts.facts import RUNTIMES, Access
from instinct_serve.hosts.target import Target, targets_of

# The rest is imported where it is used, while the connections are being made.
if TYPE_CHECKING:
    from instinct_serve import Endpoint, Plan, Request, Status
    from instinct_serve.diagnosis.causes import Diagnosis
    from instinct_serve.estimate import Estimate
    from instinct_serve.formats.stack_status import StackStatus
    from instinct_serve.hosts.facts import Host
    from instinct_serve.importing.setup import Imported
    from instinct_serve.planning.facts import Facts
    from instinct_serve.planning.sizing import Sizing
    from instinct_serve.planning.stack.declared import Stack
    from instinct_serve.planning.stack.steps import StackPlan
    from instinct_serve.runtimes.exports import Export
    from instinct_serve.runtimes.stack_exports import StackExport
    from instinct_serve.serving.listing import Overview
    from instinct_serve.serving.stack.survey import Survey

# A plan that is launched later than this is checked against its hosts again.
_FRESH_SECONDS = 2


class Client:
    """Owns the connections to `hosts`: ROCM_SSH_HOST's if there are none, else this machine. Failures raise Refusal."""

    def __init__(
        self,
        hosts: Sequence[str] = (),
        ssh_config: str | os.PathLike[str] | None = None,
        ssh_backend: str | None = None,
        runtime: str | None = None,
        sudo: bool = False,
    ) -> None:
        """`runtime` and `sudo` hold for every request that names none, and for finding endpoints."""
        if runtime not in (None, *RUNTIMES):
            raise Refusal("usage", f"{runtime!r:.60} is not a runtime.", fix=f"Use one of: {', '.join(RUNTIMES)}.")
        self.access = Access(runtime, sudo)
        self._named = [hosts] if isinstance(hosts, str) else [*hosts]
        self._ssh = os.path.abspath(os.path.expanduser(ssh_config)) if ssh_config else None, ssh_backend
        self.targets = targets_of(self._named, *self._ssh)
        if len(set(self.targets)) < len(self.targets):
            raise Refusal("usage", "The same host is named twice.", fix="Give --host once for each node.")
        self._connections = Connections(self.access)
        self._surveyed: tuple[StackPlan, Survey] | None = None
        self._decided: tuple[Plan, Facts, float] | None = None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Endpoints go on running."""
        self._connections.close()

    def plan(self, request: Request) -> Plan:
        """Decide everything and change nothing."""
        request = request.reached_by(self.access)
        if request.replace and self._is_at_hand(request):
            self._connect(self.targets)
            from instinct_serve.serving.changes import plan_replace

            plan, facts = plan_replace(request, self.targets, self._connections)
        else:
            plan, facts = self._decide(request)
        from instinct_serve.speed_notes import with_speed_notes

        return self._checked(with_speed_notes(plan, facts), facts)

    def plan_update(
        self, name: str, change: Plan | Request, unset: Sequence[str] = (), rotate_key: bool = False
    ) -> Plan:
        """What `Endpoint.update` would launch. Look at its `differences`, then give it to `up`."""
        from instinct_serve.serving.changes import plan_update

        return self._checked(*plan_update(self.get(name), change, unset, rotate_key, self._connections))

    def plan_rollback(self, name: str) -> Plan:
        from instinct_serve.serving.changes import plan_rollback

        return self._checked(*plan_rollback(self.get(name), self._connections))

    def plan_restart(self, name: str) -> Plan:
        from instinct_serve.serving.changes import plan_restart

        return self._checked(*plan_restart(self.get(name), self._connections))

    def load(
        self, file: str | os.PathLike[str], replace: bool = False, force: bool = False, offline: bool = False
    ) -> Plan:
        """A saved plan, if it still holds. It is for its own hosts, unless this client was given some."""
        from instinct_serve.formats.saved_plans import read_plan

        path = Path(file).expanduser()
        saved = read_plan(path).with_placement(force=force, offline=offline)
        return self._resume(saved, path.stat().st_mtime if path.is_file() else time.time(), replace)

    def check(self, plan: Plan) -> Plan:
        """The plan as `up` would launch it now. Raises what `up` would raise before it changes anything."""
        from instinct_serve.planning.known_faults import refuse_sure_failure
        from instinct_serve.planning.readiness import refuse_download_offline

        if not (self._decided and self._decided[0] is plan and time.monotonic() - self._decided[2] < _FRESH_SECONDS):
            plan = self._resume(plan)
        refuse_sure_failure(plan)
        if self._decided and plan.placement.offline and not plan.placement.already_running:
            for one in self._decided[1].hosts:
                refuse_download_offline(plan, one)
        return plan

    def up(self, plan: Plan, retry: bool = True, timeout: float | None = None) -> Endpoint:
        """Begin the launch, or find it running. It goes on without this process; `wait` follows it."""
        end, plan = _end(timeout), self.check(plan)
        from instinct_serve.serving.beginning import begin
        from instinct_serve.serving.endpoint import Endpoint

        assert self._decided
        facts, self._decided = self._decided[1], None
        with self._connections.until(end):
            launch = begin(plan, facts, self._connections, retry)
        return Endpoint(launch, self, self._connections, reused=bool(plan.placement.already_running))

    def get(self, name: str) -> Endpoint:
        """One that was launched from this machine is found on any host."""
        from instinct_serve.planning.request import check_name
        from instinct_serve.serving.endpoint import Endpoint
        from instinct_serve.serving.lookup import find_launch

        return Endpoint(find_launch(check_name(name.strip()), self.targets, self._connections), self, self._connections)

    def list(self) -> builtins.list[Status]:
        """The user's endpoints on these hosts."""
        return [*self.overview().own]

    def overview(self, every_host: bool = False, everyone: bool = False) -> Overview:
        """`every_host` adds the hosts of all launches from this machine, and `everyone` colleagues' endpoints."""
        self._connect(self.targets)
        from instinct_serve.serving.listing import overview

        found = overview(self.targets, self._connections, every_host, everyone)
        if found.away and not found.hosts:
            found.away[0][1].known |= found.to_dict()
            raise found.away[0][1]
        return found

    def connect(
        self, name: str, client: str, args: Sequence[str] = (), print_only: bool = False, stdout: IO[Any] | None = None
    ) -> dict[str, Any]:
        """Run a coding agent against an endpoint until it ends. `print_only` gives its settings, and runs nothing."""
        from instinct_serve.clients.access import access_of
        from instinct_serve.clients.catalog import kind_of
        from instinct_serve.clients.connect import connect

        kind = kind_of(client)
        return connect(access_of(self.get(name).status()), kind.name, args, print_only, stdout)

    def forget(self, name: str) -> dict[str, Any]:
        """Stop what can be reached of an endpoint, and delete its record even if a host does not answer."""
        from instinct_serve.serving.forgetting import forget

        return forget(name, self.targets, self._connections) or self.get(name).stop()

    def plan_stack(
        self, file: str | os.PathLike[str], force: bool = False, offline: bool = False, rotate_key: bool = False
    ) -> StackPlan:
        """What would make the hosts match a stack file. This client's hosts win over those at the top of the file."""
        stack = self._read_stack(file, force=force, offline=offline)
        self._connect(stack.targets)
        from instinct_serve.serving.stack.planning import plan_stack

        def check(plan: Plan, facts: Facts) -> Plan:
            return self.check(self._checked(plan, facts))

        self._surveyed = plan_stack(stack, self._connections, check, rotate_key)
        return self._surveyed[0]

    def apply(self, plan: StackPlan, timeout: float | None = None, retry: bool = True) -> StackStatus:
        """Take its steps. At `timeout` it is still `starting`: plan and apply the file again to carry on."""
        from instinct_serve.serving.stack.applying import Applier

        if not (self._surveyed and self._surveyed[0] is plan):
            message = "A stack's plan is applied once, by the client that has just made it."
            raise Refusal("usage", message, fix="Call plan_stack again.")
        seen, self._surveyed = self._surveyed[1], None
        return Applier(plan, seen, self._on, self._connections, _end(timeout), retry).run()

    def down(self, file: str | os.PathLike[str]) -> dict[str, Any]:
        """Stop a stack's gateway and all its services on the hosts that the file names."""
        from instinct_serve.serving.stack.down import take_down

        return take_down(self._read_stack(file), self._on, self._connections)

    def pull(self, request: Request, timeout: float | None = None) -> dict[str, Any]:
        """Fetch the image and the weights, holding no GPU. After `timeout` it goes on, and the same call finds it."""
        from instinct_serve.planning.ahead import decide_ahead
        from instinct_serve.serving.fetching import pull

        end, (plan, facts) = _end(timeout), self._decide(request, decide_ahead)
        return pull(self.check(self._checked(plan, facts)), facts, self._connections, end)

    def prune(self, confirm: Callable[[dict[str, Any]], bool] = lambda listed: False) -> dict[str, Any]:
        """List what this tool fetched for the user. What nothing uses is removed if `confirm` says so of that list."""
        from instinct_serve.serving.fetching import leftovers, prune
        from instinct_serve.serving.lookup import working_hosts

        found = leftovers(working_hosts(self.targets, self._connections), self._connections)
        listed = prune(found, self._connections, remove=False)
        return prune(found, self._connections, remove=True) if listed["unused"] and confirm(listed) else listed

    def export(self, request: Request, tool: str) -> Export:
        """The plan as a file for `compose`, `kubernetes` or `slurm`."""
        plan, facts = self._decide(replace(request, runtime=request.runtime or tool) if tool == "slurm" else request)
        from instinct_serve.runtimes.exports import export

        return export(plan, tool, any(plan.spec.model in one.checkpoints for one in facts.hosts))

    def export_stack(self, file: str | os.PathLike[str], tool: str, **settings: object) -> StackExport:
        """A stack as one file. `settings` are keys of a stack file, such as `gpu`, and win over those at its top."""
        from instinct_serve.serving.stack.exporting import export_stack

        return export_stack(self._read_stack(file, **settings), tool, self._connections)

    def estimate(self, request: Request, vram_gb: float | None = None, vllm_version: str | None = None) -> Estimate:
        """A model's memory with exactly these settings, and no recipe's."""
        from instinct_serve.estimate import estimate

        return estimate(request, vram_gb, vllm_version, self._only_host(), bool(self._named), self._connections)

    def size(
        self,
        request: Request,
        concurrency: int,
        input_len: int = 1024,
        output_len: int = 1024,
        max_tpot_ms: float | None = None,
    ) -> Sizing:
        """The layouts and precisions for this workload, by predicted speed; those that need the fewest GPUs first."""
        self._refuse_both(request.gpu)
        targets = self._connect(self.targets if request.gpu is None else ())
        from instinct_serve.models.speed import Workload
        from instinct_serve.sizing import size

        request = request.reached_by(self.access)
        return size(request, Workload(concurrency, input_len, output_len), max_tpot_ms, targets, self._connections)

    def detect(self) -> dict[str, Any]:
        from instinct_serve.formats.reports import detected

        return detected(self._inspect())

    def validate(
        self, image: str | None = None, hf_cache: str | None = None, download_gb: float = 0, auto_fix: bool = False
    ) -> dict[str, Any]:
        from instinct_serve.formats.reports import validated
        from instinct_serve.hosts import autofix, checks
        from instinct_serve.hosts.findings import Needs
        from instinct_serve.models.token import hub_token

        host = self._inspect(hf_cache)
        report, shell = checks.validate(host, Needs(image, download_gb, bool(hub_token()))), self._connections.to
        return validated(host, *(autofix.auto_fix(shell(self.targets[0]), report) if auto_fix else (report, [])))

    def models(
        self, text: str = "", gpu: str | None = None, gpu_count: int | None = None, offline: bool = False
    ) -> dict[str, Any]:
        """What can be served on the host, or on `gpu_count` of `gpu`."""
        from instinct_serve.formats.model_list import listed, usual_gpus
        from instinct_serve.hardware import named_hardware
        from instinct_serve.recipes.catalog import load_catalog

        if gpu is None and gpu_count:
            raise Refusal("usage", "--gpu-count goes with --gpu.", "Add --gpu NAME, or leave it out to read the host.")
        self._refuse_both(gpu)
        hardware, count = usual_gpus(self._inspect()) if gpu is None else (named_hardware(gpu), gpu_count or 1)
        return listed(load_catalog(offline), hardware, count, text)

    @staticmethod
    def diagnose(log: Iterable[str], exit_code: int | None = None) -> Diagnosis:
        """The cause of a failure, from a log or its lines."""
        from instinct_serve.diagnosis.causes import Circumstances, diagnose

        # Python and Ray report a signal as its negative number, a shell and an engine as 128 plus it.
        circumstances = Circumstances(exit_code=128 - exit_code if exit_code and exit_code < 0 else exit_code)
        return diagnose(log.splitlines() if isinstance(log, str) else log, circumstances)

    @staticmethod
    def import_setup(
        content: str | bytes,
        folder: str | os.PathLike[str] | None = None,
        variables: Mapping[str, str] | None = None,
        gpu: str | None = None,
        offline: bool = False,
    ) -> Imported:
        """The text of a command, script or Compose file as a stack. `folder` holds its .env and the like."""
        from instinct_serve.importing.setup import import_setup

        content = content.encode(errors="replace") if isinstance(content, str) else content
        return import_setup(content, None if folder is None else Path(folder).expanduser(), variables, gpu, offline)

    @staticmethod
    def sync_recipes(
        source: str | None = None, image: str | None = None, force: bool = False, offline: bool = False
    ) -> dict[str, Any]:
        from instinct_serve.recipes.sync import sync_and_report

        return sync_and_report(source, image, force, offline)

    @staticmethod
    def install_skill(
        folder: str | os.PathLike[str] = "~/.claude/skills", confirm: Callable[[dict[str, str]], object] | None = None
    ) -> Path:
        """Another skill of the same name is replaced only if `confirm` says so."""
        from instinct_serve.installing import install_skill

        return install_skill(Path(os.path.expanduser(folder)).absolute(), confirm)

    def _read_stack(self, file: str | os.PathLike[str], **flags: object) -> Stack:
        packages.require("yaml")
        from instinct_serve.formats.stack import read_stack

        flags |= {"host": self._named, "ssh_config": self._ssh[0], "ssh_backend": self._ssh[1]}
        flags |= {"runtime": self.access.runtime, "sudo": self.access.sudo}
        return read_stack(Path(os.path.expanduser(file)), {key: value for key, value in flags.items() if value})

    def _on(self, targets: Sequence[Target]) -> Client:
        """For one service's hosts, over this client's connections."""
        other = copy.copy(self)
        other.targets, other._named, other._ssh, other._decided = tuple(targets), [], (None, None), None
        return other

    def _decide(self, request: Request, how: Callable[[Request, Facts], Plan] | None = None) -> tuple[Plan, Facts]:
        request = request.reached_by(self.access)
        self._refuse_both(request.gpu if request.describes_hardware else None)
        targets = self._connect(self.targets if self._is_at_hand(request) else ())
        try:
            return self._decide_on(targets, request, how)
        except Refusal as refusal:
            # Slurm's commands are also installed on machines that belong to no cluster.
            if refusal.code != "slurm_unavailable" or request.gpu is None or self.targets[0].host:
                raise
            plan, facts = self._decide_on((), request, how)
            return plan.noting("No Slurm answers on this machine, so no cluster has checked the job."), facts

    def _decide_on(
        self, targets: Sequence[Target], request: Request, how: Callable[[Request, Facts], Plan] | None
    ) -> tuple[Plan, Facts]:
        from instinct_serve.gather import Gatherer, completed
        from instinct_serve.planning.decide import decide

        request = completed(request, targets)
        gatherer = Gatherer(request, targets, self._connections)
        return gatherer.answer(lambda facts: (how or decide)(request, facts)), gatherer.facts

    def _is_at_hand(self, request: Request) -> bool:
        is_cluster = request.runtime == "slurm" and (self.targets[0].host or shutil.which("sbatch"))
        return request.gpu is None or bool(is_cluster)

    def _resume(self, plan: Plan, saved_at: float | None = None, replacing: bool = False) -> Plan:
        own = [node.target for node in plan.nodes if node.target]
        is_among = saved_at is None and {one.host for one in self.targets} <= {one.host for one in own}
        own = own if is_among or not self._named else []
        config, backend = self._ssh
        targets = [replace(one, ssh_config=config or one.ssh_config, backend=backend or one.backend) for one in own]
        if (count := len(targets or self.targets)) != len(plan.nodes):
            message = f"The plan is for {len(plan.nodes)} host{'s' * plan.is_group}, not {count}."
            raise Refusal("usage", message, fix="Give --host once for each of them, or make a new plan.")
        self._connect(targets or self.targets)
        from instinct_serve.gather import gather_for
        from instinct_serve.planning.resume import resume

        facts = gather_for(plan, targets or self.targets, self._connections)
        if replacing and not plan.placement.replaces:
            from instinct_serve.serving.changes import saved_as_change

            if change := saved_as_change(plan, facts, saved_at, self._connections):
                return self._checked(change, facts)
        return self._checked(resume(plan, facts, saved_at, replacing), facts)

    def _checked(self, plan: Plan, facts: Facts) -> Plan:
        """Adds the hosts' warnings to the plan, and refuses a host that is not ready."""
        from instinct_serve.planning.readiness import readiness

        report = readiness(plan, facts)
        if report.warnings:
            fix = ["--auto-fix"] * any(finding.check == "numa_balancing" for finding in report.warnings)
            advice = (
                f"For the host's warnings, run: {invocation.command('validate', *facts.hosts[0].target.flags(), *fix)}"
            )
            plan = plan.noting(*(finding.message for finding in report.warnings), advice)
        if report.errors and not plan.placement.already_running:
            first, errors = report.errors[0], [error.to_json() for error in report.errors]
            raise first.refusal(**plan.to_dict(), ready=False, errors=errors)
        if plan.nodes[0].batch and facts.hosts and not plan.placement.already_running:
            from instinct_serve.runtimes.slurm.trial import tried

            plan = tried(plan, facts, self._connections.to(facts.hosts[0].target))
        self._decided = (plan, facts, time.monotonic()) if facts.hosts else None
        return plan

    def _connect(self, targets: Sequence[Target]) -> Sequence[Target]:
        for target in targets:
            self._connections.to(target)
        return targets

    def _inspect(self, hf_cache: str | None = None) -> Host:
        shell = self._connections.to(self._only_host())
        from instinct_serve.runtimes import inspect_host

        return inspect_host(shell, self.targets[0].label, hf_cache, access=self.access)

    def _only_host(self) -> Target:
        if len(self.targets) > 1:
            raise Refusal("usage", "This command takes one host, and several are named.", fix="Run it once for each.")
        return self.targets[0]

    def _refuse_both(self, gpu: str | None) -> None:
        if gpu is not None and self._named:
            raise Refusal("usage", "--gpu describes hardware that is not at hand, and --host names some.", "Give one.")


def _end(timeout: float | None) -> float:
    return time.monotonic() + (math.inf if timeout is None else timeout)

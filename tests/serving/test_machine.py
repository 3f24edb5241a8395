"""The launch machine's decisions: events in, actions out, with no host."""

import random
from dataclasses import replace

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.diagnosis.causes import garbled
from instinct_serve.errors import Refusal
from instinct_serve.hardware import named_hardware
from instinct_serve.hosts.target import Target
from instinct_serve.launch import Launch
from instinct_serve.planning.plan import Node, Placement, Plan, ServerSpec
from instinct_serve.planning.reservations import Reservation
from instinct_serve.runtimes.seam import Claim, Job, Observation
from instinct_serve.serving import events as e
from instinct_serve.serving.machine import step
from serving.test_recovery import CAPTURE, SMALL_CACHE

RUNNING = Observation(container="c", running=True, started_at="noon", log=("Loading weights",))
PREPARING = Observation(marks=frozenset({"lives", "preparing", "pulling"}))
AT_THE_BARRIER = Observation(marks=frozenset({"lives", "preparing", "waiting"}))


def died(rule=CAPTURE):
    return Observation(container="c", exit_code=1, log=tuple(rule["print"]))


def launch_of(hosts=1, flags=(), replaces=(), **fields):
    nodes = tuple(Node((0,), Target(f"node{rank}")) for rank in range(hosts))
    spec = ServerSpec("acme/m", "image", parse_arguments(flags, "user"), {"VLLM_ROCM_USE_AITER": "1"})
    plan = Plan(spec, Placement("chat", named_hardware("mi300x"), nodes, replaces=replaces))
    return Launch(plan, "1", tuple(Job(f"job-0-{rank}", claimed=True) for rank in range(hosts)), **fields)


def observed(launch, *ranks, waiting=True, healthy=False, now=0):
    return step(launch, e.Observed(launch.jobs, ranks, waiting, healthy, stall_seconds=100), now)


def inspected(launch, *ranks, waiting=True, **more):
    return step(launch, e.Inspected(launch.jobs, ranks, waiting, **more), 0)


def kinds(actions):
    return [type(action) for action in actions]


def test_a_failure_with_a_safe_remedy_is_retried_once_its_gpus_are_freed():
    launch, actions = inspected(launch_of(), died())
    assert actions[1:] == (e.Remove(), e.Place(releasing=True))
    assert (launch.state, launch.plan.spec.arguments[-1].flag, len(launch.fixes)) == ("starting", "--enforce-eager", 1)


@pytest.mark.parametrize(
    ("launch", "rule"),
    [
        (launch_of(retry=False), CAPTURE),
        (launch_of(tried=("a", "b", "c")), CAPTURE),
        (launch_of(flags=["--max-model-len", "8000"]), SMALL_CACHE),
    ],
    ids=["--no-retry", "retries used up", "the user's own flag"],
)
def test_otherwise_the_remedy_is_only_offered(launch, rule):
    failed, actions = inspected(launch, died(rule))
    assert (failed.state, failed.plan, kinds(actions)) == ("failed", launch.plan, [e.KeepLogs, e.Remove, e.Offer])


def test_a_stall_is_time_without_progress():
    launch, _ = observed(launch_of(), RUNNING)
    assert e.Inspect(stalled=True) not in observed(launch, RUNNING, now=99)[1]
    assert e.Inspect(stalled=True) not in observed(launch, replace(RUNNING, log=("more",)), now=9999)[1]
    assert e.Inspect(stalled=True) in observed(launch, RUNNING, now=101)[1]
    assert observed(launch, RUNNING, now=101, waiting=False)[1] == ()
    failed, actions = inspected(launch, RUNNING, stalled=True)
    assert (failed.failure["code"], e.Remove() in actions) == ("stalled", True)


def test_an_endpoint_that_has_answered_is_not_removed_while_it_runs():
    launch = launch_of(state="ready")
    after, actions = inspected(launch, RUNNING, stalled=True)
    assert (after, kinds(actions)) == (launch, [e.Conclude])


def test_a_change_that_its_job_committed_is_not_removed_for_a_later_failed_check():
    change = launch_of(previous=launch_of())
    assert kinds(inspected(change, RUNNING, stalled=True)[1]) == [e.Conclude]
    assert e.Remove() in inspected(change, replace(RUNNING, marks=frozenset({"started"})), stalled=True)[1]


def test_a_group_starts_together():
    assert observed(launch_of(2), AT_THE_BARRIER, PREPARING)[1] == ()
    assert observed(launch_of(2), AT_THE_BARRIER, AT_THE_BARRIER, waiting=False)[1] == (e.OpenBarrier((0, 1)),)


@pytest.mark.parametrize("state", ["starting", "ready"])
def test_a_lost_rank_ends_the_group_only_for_one_who_waits(state):
    launch, lost = launch_of(2, state=state), Observation(container="c", exit_code=137)
    same, (conclusion,) = inspected(launch, RUNNING, lost, waiting=False)
    assert (same, conclusion.failure["failed_host"]) == (launch, "node1")
    failed, actions = inspected(launch, RUNNING, lost)
    assert (failed.state, failed.failure["failed_host"], e.Remove() in actions) == ("failed", "node1", True)


def test_a_replaced_launch_that_still_prepares_ends_at_once_and_a_container_serves_on():
    serving = Reservation("chat", "me", (), "m", (0,), 8000, None, 1, None, 0, 1, True, "c0ffee")
    preparing = replace(serving, container_id=None)
    own = serving, preparing, replace(preparing, name="other")
    assert step(launch_of(replaces=("chat",)), e.Begun(own), 0)[1] == (
        e.EndReplaced(preparing),
        e.Place(releasing=True),
    )


def test_a_retry_replaces_nothing_a_second_time():
    assert inspected(launch_of(replaces=("old",)), died())[0].plan.placement.replaces == ()


def test_a_change_that_is_retried_still_replaces_the_server_that_came_back():
    change = launch_of(replaces=("chat",), previous=launch_of(state="ready"))
    assert inspected(change, died())[0].plan.placement.replaces == ("chat",)


def test_only_one_who_waits_lets_the_old_server_go():
    change, on_trial = (
        launch_of(previous=launch_of(state="ready")),
        replace(RUNNING, marks=frozenset({"lives", "started"})),
    )
    looked, actions = step(change, e.Checked(change.jobs, (on_trial,), False, {}), 0)
    assert (looked.state, actions) == ("starting", (e.Conclude(),))
    checked, actions = step(change, e.Checked(change.jobs, (on_trial,), True, {}), 0)
    assert (checked.state, actions) == ("starting", (e.Accept(),))
    assert step(checked, e.Accepted(in_time=False), 0) == (checked, (e.Inspect(),))
    assert step(checked, e.Accepted(in_time=True), 0)[0].state == "ready"


def test_one_that_became_ready_with_nobody_waiting_is_not_removed_for_a_stall():
    restarted = replace(RUNNING, restart_policy="unless-stopped")
    assert kinds(inspected(launch_of(), restarted, stalled=True)[1]) == [e.Conclude]


class Died(Exception):
    """The process was killed, or lost its connection."""


class World:
    """A record and its hosts. Processes look, act and die in a random order; their looks may be out of date."""

    def __init__(self, chance):
        self.chance, self.count, self.may_die = chance, 0, True
        self.record = replace(launch_of(chance.choice([1, 1, 2, 3])), retry=chance.random() < 0.8)
        self.on_hosts, self.looks = {}, []

    def handle(self, event, waiting=True):
        if self.record:
            self.record, actions = step(self.record, event, self.count)
            for action in actions:
                assert waiting or not isinstance(action, e.Remove | e.Start | e.Accept), "looking changed something"
                self.maybe_die()
                outcome = self.perform(action, waiting)
                self.check()
                self.maybe_die()
                if outcome:
                    self.handle(outcome, waiting)

    def maybe_die(self):
        if self.may_die and self.chance.random() < 0.08:
            raise Died

    def perform(self, action, waiting):
        launch, chance = self.record, self.chance
        match action:
            case e.Start():
                claims = tuple(Claim(chance.random() < 0.85) for _ in launch.jobs)
                self.on_hosts |= {
                    job.id: PREPARING for job, claim in zip(launch.jobs, claims, strict=True) if claim.held
                }
                return e.Refused(Refusal("disk_full", "", "")) if chance.random() < 0.05 else e.Claimed(claims)
            case e.Place():
                self.count += 1
                jobs = tuple(Job(f"job-{self.count}-{rank}") for rank in range(len(launch.jobs)))
                return e.Refused(Refusal("no", "", "")) if chance.random() < 0.1 else e.Placed(launch.plan, jobs)
            case e.Remove():
                for job in launch.jobs:
                    self.maybe_die()
                    self.on_hosts.pop(job.id, None)
            case e.Forget(replaced=False):
                self.record = None
            case e.Inspect(stalled, suspected):
                return e.Inspected(launch.jobs, self.ranks(), waiting, stalled, suspected)
            case e.Accept():
                return e.Accepted(all(rank.running for rank in self.ranks()))
            case e.Check():
                self.looks.append(e.Checked(launch.jobs, self.ranks(), waiting, chance.choice([{}, garbled("!!!!")])))
        return None

    def ranks(self):
        return tuple(self.on_hosts.get(job.id, Observation()) for job in self.record.jobs)

    def look(self, waiting):
        healthy = all(rank.running for rank in self.ranks()) and self.chance.random() < 0.5
        return e.Observed(self.record.jobs, self.ranks(), waiting, healthy, self.chance.choice([-1, 99, 99]))

    def check(self):
        named = {job.id for job in self.record.jobs} if self.record else set()
        assert self.on_hosts.keys() <= named, "a GPU is held by a job that no record names"
        ranks = [job.rpartition("-")[2] for job in self.on_hosts]
        assert len(set(ranks)) == len(ranks), "a rank has two containers"

    def turn(self):
        chance, roll = self.chance, self.chance.random()
        if roll < 0.35 and self.on_hosts:
            later = [RUNNING, RUNNING, AT_THE_BARRIER, died(), died(SMALL_CACHE), Observation(engine_down="down")]
            self.on_hosts[chance.choice(sorted(self.on_hosts))] = chance.choice(later)
        elif roll < 0.65:
            self.looks.append(self.look(waiting=chance.random() < 0.7))
        elif roll < 0.99 and self.looks:
            event = self.looks.pop(chance.randrange(len(self.looks)))
            self.handle(event, event.waiting)
        elif roll >= 0.99:
            self.handle(e.Stopped())


def test_no_order_of_events_leaves_a_gpu_held_by_nothing_or_two_containers():
    endings = set()
    for seed in range(300):
        world = World(random.Random(seed))
        for turn in range(60):
            try:
                world.handle(e.Begun(())) if turn == 0 else world.record and world.turn()
            except Died:
                world.check()
        if world.record and world.record.state == "failed":
            world.may_die = False
            world.on_hosts = dict.fromkeys(world.on_hosts, RUNNING)
            world.handle(world.look(waiting=True))
            assert not world.on_hosts, f"seed {seed}: a failed launch keeps its GPUs"
        endings.add(world.record and (world.record.state, bool(world.record.tried)))
    assert {None, ("failed", True), ("ready", True), ("ready", False)} <= endings

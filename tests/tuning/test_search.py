"""The search against made-up servers."""

import json
import random
from dataclasses import asdict, dataclass, field, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instinct_serve import shapes
from instinct_serve.tuning import search as s


@dataclass
class Server:
    speed: float
    tpot_ms: float = 20
    garbles: bool = False
    starts: int = 99  # how many of its starts work
    dies_under_load: bool = False


@dataclass
class World:
    """`servers[0]` is the original. `upsets` is how often something else goes wrong."""

    servers: list
    noise: float = 0
    upsets: float = 0
    seed: int = 0
    serving: int = 0
    steps: list = field(default_factory=list)

    def tune(self, search=None):
        search, dice = search or s.Search(3600, 12), random.Random(self.seed)
        while (step := s.next_step(search)).do not in ("finish", "stuck"):
            self.steps.append((step, self.serving))
            assert len(self.steps) < 200
            search = self.take(step, replace(search, spent=search.spent + 60), dice)
            if self.upsets:
                search = shapes.read(s.Search, json.loads(json.dumps(asdict(search))))
                search = s.ended(search, "request") if dice.random() < self.upsets / 8 else search
        return search, step

    def take(self, step, search, dice):
        server = self.servers[step.trial]
        if step.do == "launch":
            server.starts -= 1
            self.serving = step.trial if server.starts >= 0 else self.serving
            return s.launched(search, step.trial, None if server.starts >= 0 else "no start", 60)
        if dice.random() < self.upsets / 4:
            return s.went_down(search, "crashed")
        if step.do == "propose":
            return s.proposed(search, s.Trial("idea") if len(search.trials) < len(self.servers) else None)
        assert step.trial == self.serving
        if step.do == "verify":
            return s.verified(search, "junk" if server.garbles else None, 60)
        if server.dies_under_load:
            return s.not_measured(search, "died")
        luck = dice.lognormvariate(0, self.noise)
        return s.measured(
            search, s.Sample(server.speed * luck, server.tpot_ms / luck, 60, int(dice.random() < self.upsets / 4))
        )


def verdicts(*servers, **limits):
    return [trial.verdict for trial in World([*servers]).tune(s.Search(3600, 12, **limits))[0].trials[1:]]


rarely = st.sampled_from([False, False, False, True])
servers = st.builds(Server, st.floats(50, 400), st.floats(5, 60), rarely, st.sampled_from([99, 99, 0, 1, 2]), rarely)


@settings(max_examples=400)
@given(
    st.builds(Server, st.just(100.0), starts=st.sampled_from([99, 99, 99, 0])),
    st.lists(servers, max_size=8),
    st.sampled_from([0, 0.02, 0.2]),
    st.sampled_from([0, 0, 0.1, 0.4]),
    st.integers(0, 1000),
    st.builds(s.Search, st.sampled_from([1, 1500, 9999]), st.integers(1, 12), st.sampled_from([None, 15, 40])),
)
def test_it_always_ends_on_the_best_or_the_original(original, others, noise, upsets, seed, search):
    world = World([replace(one) for one in (original, *others)], noise, upsets, seed)
    search, last = world.tune(search)
    if last.do == "stuck":
        assert search.best == 0 and (original.starts == 0 or upsets)
        return
    best, server = search.trials[world.serving], world.servers[world.serving]
    assert world.serving == search.best and not search.is_down
    assert len(search.trials) <= search.most_trials + 1 and all(trial.verdict for trial in search.trials)
    if world.serving:
        assert best.verified and len(best.samples) >= 2 and not (server.garbles or server.dies_under_load)
    if not (noise or search.max_tpot_ms):
        sound = [world.servers[at].speed for at, one in enumerate(search.trials) if one.verdict in ("noise", "slower")]
        assert server.speed >= original.speed
        is_second_choice = any(one.failures for one in search.trials)
        assert is_second_choice or all(speed <= 1.0301 * server.speed for speed in sound)


def test_only_a_sound_gain_wins():
    found = verdicts(
        Server(100),
        Server(200),
        Server(900, garbles=True),
        Server(204),
        Server(150),
        Server(900, starts=0),
        Server(230),
    )
    assert found == ["faster", "failed_verify", "noise", "slower", "did_not_start", "faster"]


def test_a_trial_that_garbles_is_replaced_at_once():
    world = World([Server(100), Server(900, garbles=True), Server(50)])
    world.tune()
    assert [step for step, serving in world.steps if serving == 1][-2:] == [s.Step("verify", 1), s.Step("launch", 0)]


def test_a_winner_that_does_not_start_again_gives_way_to_the_one_before():
    world = World([Server(100), Server(200), Server(300, starts=1), Server(50)])
    assert (world.tune()[0].best, world.serving) == (1, 1)


def test_no_trial_is_made_where_the_original_is_wrong():
    search, _ = World([Server(100, garbles=True), Server(200)]).tune()
    assert (len(search.trials), search.ended_by) == (1, "check_failed")


def test_the_limit_for_each_token_comes_before_throughput():
    assert verdicts(Server(100, 20), Server(300, 40), Server(150, 25), max_tpot_ms=30) == ["over_limit", "faster"]
    found = verdicts(Server(100, 50), Server(60, 45), Server(80, 25), Server(90, 29), max_tpot_ms=30)
    assert found == ["over_limit", "faster", "faster"]


@pytest.mark.parametrize("seconds", [900, 1500, 2400])
def test_the_way_back_fits_the_budget(seconds):
    search, _ = World([Server(100), *(Server(50) for _ in range(12))]).tune(s.Search(seconds, 12))
    assert search.ended_by == "time" and seconds - 400 < search.spent <= seconds


@pytest.mark.parametrize(
    ("gain", "noise", "least", "most"), [(1, 0.02, 0, 0.03), (1, 0.1, 0, 0.05), (1, 0.3, 0, 0.05), (1.1, 0.02, 0.9, 1)]
)
def test_how_often_a_trial_wins(gain, noise, least, most):
    wins = [World([Server(100), Server(100 * gain)], noise, seed=seed).tune()[0].best for seed in range(1000)]
    print(gain, noise, sum(wins))
    assert least <= sum(wins) / len(wins) <= most

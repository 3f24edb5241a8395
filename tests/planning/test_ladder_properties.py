"""What holds of the ladder for any model, pool and request."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from instinct_serve.hardware import named_hardware
from instinct_serve.models.fit import estimate_fit, settings_from
from instinct_serve.models.parallel import split_problem
from instinct_serve.planning.draft import draft_plan
from instinct_serve.planning.layout_fit import Candidate
from instinct_serve.planning.pool import Pool
from instinct_serve.planning.request import Request
from instinct_serve.planning.search import climb
from instinct_serve.recipes.images import ImageChoice
from instinct_serve.recipes.selection import Selection
from models.model_configs import CONFIGS, checkpoint
from recipes.support import MODEL, ROCM


@st.composite
def cases(draw):
    hardware = named_hardware(draw(st.sampled_from(["mi210", "mi300a", "mi300x", "mi355x"])))
    gpus, nodes = draw(st.integers(1, 8)), draw(st.sampled_from([1, 1, 2, 3]))
    weights_gb = hardware.vram_gb * gpus * nodes * draw(st.floats(0.01, 0.9))
    model = checkpoint(draw(st.sampled_from(sorted(CONFIGS))), weights_gb, max_position_embeddings=2**22)
    minor = draw(st.sampled_from([19, 28, 33, 35]))
    selection = Selection(MODEL, tp=draw(st.sampled_from([None, 1, 4, 8])))
    length = draw(st.sampled_from([[], [], ["--max-model-len", "4096"], ["--max-model-len", "2M"]]))
    goal = draw(st.sampled_from([None, "latency", "throughput"]))
    return (
        Candidate(selection, model, ImageChoice(f"{ROCM}:v0.{minor}.0", (0, minor, 0))),
        Request(MODEL, goal=goal, vllm_args=length),
        Pool(hardware, gpus, gpus, nodes),
    )


@given(cases())
def test_a_plans_own_arguments_fit_its_own_gpus(case):
    candidate, request, pool = case
    trial = climb(*case)
    if not trial.works:
        assert trial.check.problem
        return
    plan = draft_plan(trial, request, pool)
    engine = settings_from(plan.spec.arguments, candidate.image.version)
    fit = estimate_fit(candidate.checkpoint, pool.hardware.vram_gb, engine, pool.hardware.gfx)
    assert (fit.verdict != "no", fit.context_limited, fit.max_model_len) == (
        True,
        False,
        plan.explanation.max_model_len,
    )
    assert split_problem(candidate.checkpoint, engine) is None
    assert (
        plan.spec.tp * plan.spec.pp * plan.spec.dp
        == sum(len(node.gpus) for node in plan.nodes)
        <= pool.free * pool.nodes
    )
    assert set(request.arguments) <= set(plan.spec.arguments)


@given(cases())
def test_one_more_gpu_never_turns_a_plan_into_a_refusal(case):
    candidate, request, pool = case
    larger = replace(pool, free=pool.free + 1, total=pool.total + 1)
    assert climb(candidate, request, larger).works >= climb(*case).works


@given(cases())
def test_no_smaller_tp_would_have_left_six_gib(case):
    candidate, request, pool = case
    candidate = replace(candidate, selection=replace(candidate.selection, tp=None))
    request, pool = replace(request, goal=None), replace(pool, nodes=1)
    chosen = climb(candidate, request, pool).layout.tp
    assert not any(climb(candidate, replace(request, tp=tp), pool).comfortable for tp in range(1, chosen))

import pytest

from instinct_serve.hardware import GIB
from instinct_serve.models.bandwidth import bytes_read_per_token
from instinct_serve.models.parallel import pp_problem, tp_problem
from models.model_configs import checkpoint

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def groups(*weights):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{n}": {"weights": group} for n, group in enumerate(weights)},
    }


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("stated", "precision"),
    [
        (None, "bf16"),
        (BLOCK_FP8, "fp8"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quantization": {"quant_algo": "FP8"}}, "fp8"),
        (groups({"num_bits": 8, "type": "float"}), "fp8"),
        (groups({"num_bits": 8, "type": "int"}), "int8"),
        (groups({"num_bits": 4, "type": "float", "group_size": 32}), "mxfp4"),
        (groups({"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float", "group_size": 16}), "nvfp4"),
        (quark(dtype="fp4", group_size=32), "mxfp4"),
        (quark(dtype="fp8_e4m3"), "fp8"),
        (quark(dtype="uint4"), "int4"),
        ({"quant_method": "novel"}, "novel"),
    ],
)
def test_precision(stated, precision):
    assert checkpoint(quantization_config=stated).precision == precision


def test_remote_code_is_needed_only_for_a_type_that_is_not_built_in():
    auto_map = {"AutoConfig": "configuration.Config"}
    assert checkpoint("unknown", auto_map=auto_map).needs_remote_code
    assert not checkpoint("mla", auto_map=auto_map).needs_remote_code
    assert not checkpoint("unknown").needs_remote_code


@pytest.mark.parametrize(
    ("model", "tp", "cause"),
    [
        (checkpoint(), 8, None),
        (checkpoint(), 3, "16 attention heads"),
        (checkpoint(num_attention_heads=24, num_key_value_heads=6), 4, "6 KV heads"),
        (checkpoint(num_attention_heads=9, num_key_value_heads=3, intermediate_size=1536, vocab_size=49152), 3, None),
        (checkpoint("delta-net"), 16, "8 linear-attention key heads"),
        (checkpoint("mamba2"), 8, "4 Mamba groups"),
        (checkpoint("mamba2-one-group"), 8, None),
        (checkpoint(intermediate_size=1536, quantization_config=BLOCK_FP8), 4, None),
        (checkpoint(intermediate_size=1536, quantization_config=BLOCK_FP8), 8, "blocks of 128"),
        (checkpoint(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 512}), 8, "blocks of 512"),
    ],
)
def test_tensor_parallel_sizes(model, tp, cause):
    problem = tp_problem(model, tp)
    assert cause in problem if cause else problem is None


def test_experts_in_fp8_blocks_need_expert_parallelism_or_a_newer_vllm():
    model = checkpoint("moe", moe_intermediate_size=1536, quantization_config=BLOCK_FP8)
    assert "--enable-expert-parallel" in tp_problem(model, 8)
    assert tp_problem(model, 8, vllm_version=(0, 28, 0))
    assert tp_problem(model, 8, expert_parallel=True) is None
    assert tp_problem(model, 8, vllm_version=(0, 33, 0)) is None


def test_pipeline_stages():
    assert pp_problem(checkpoint(), 5) is None
    assert "12 layers" in pp_problem(checkpoint(), 13)
    assert pp_problem(checkpoint("shared-cache"), 2)


def test_a_step_reads_the_active_experts_and_one_row_of_the_input_table():
    experts, table = 12 * 8 * 3 * 1024 * 256 * 2, 4096 * 1024 * 2
    assert bytes_read_per_token(checkpoint(weights_gb=1, tie_word_embeddings=True)) == GIB
    assert bytes_read_per_token(checkpoint(weights_gb=1)) == GIB - table
    sparse = checkpoint("moe", 0.25, tie_word_embeddings=False)  # about the size that its config implies
    assert bytes_read_per_token(sparse) == GIB // 4 - table - experts * 6 // 8
    assert bytes_read_per_token(checkpoint("moe", num_experts_per_tok=None)) is None


def test_replicas_cut_the_experts_too():
    model = checkpoint("moe")
    assert "TP 1 x DP 3 does not divide the experts' width of 256" in tp_problem(model, 1, dp=3)
    assert tp_problem(model, 2, dp=4) is tp_problem(model, 1, True, dp=3) is tp_problem(checkpoint(), 1, dp=3) is None

"""Real vLLM, on the CPU: two starts."""

import json

from rig import cpu_vllm
from serving.support import User, differences, inspected
from serving.test_real_vllm import NAME, REAL, answers_a_chat_request


def test_tune_finds_a_planted_limit_and_bench_replays_prompts(vllm_host, tmp_path):
    user = User(vllm_host, "openssh")
    # Two threads that wait for each other crawl on a busy machine, which would scatter the runs. And on a CPU
    # without BF16 arithmetic, a batch gains much only in float32.
    steady = ("--env", "OMP_NUM_THREADS=1", "--", "--enforce-eager", "--dtype", "float32")
    up = user.up("--max-model-len", "256", *steady, "--max-num-seqs", "1", **REAL)

    # 96 steps against 6. A step of so small a model costs little more for 16 requests than for one.
    load = ["--concurrency", "16", "--input-len", "2", "--output-len", "6", "--rounds", "1"]
    done = user.run("tune", NAME, *load, "--trials", "1", "--yes")
    assert differences(done) == {"--max-num-seqs": ("1", None)}, done
    assert done["best"]["verified"] and done["best"]["gain"] > 2
    assert "--max-num-seqs" not in inspected(vllm_host, NAME)["Config"]["Cmd"]
    assert answers_a_chat_request(up, None)

    rows = [{"prompt": "Count to fifty. " * 10}, {"messages": [{"role": "user", "content": "Tell a story. " * 10}]}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--concurrency", "2", "--rounds", "1", "--output-len", "4", "--prompts", tmp_path / "own.jsonl"]
    bench = user.run("bench", NAME, *flags)
    assert (bench["model_id"], bench["levels"][0]["requests"], bench["levels"][0]["failed"]) == (cpu_vllm.MODEL, 2, 0)
    # Some 45 tokens of each prompt, and 30 of the chat template.
    assert 65 < bench["input_tokens"] < 90, bench

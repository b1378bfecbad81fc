"""Starts each engine's checks on two ranks, with the entry points that a wheel would have."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from huggingface_hub import snapshot_download

HERE = Path(__file__).parent
in_both = pytest.mark.parametrize("engine", ["vllm", "sglang"])
DEVICE = os.environ.get("JITCCL_DEVICE", "sim:sm90")
"""Only the checks of graphs follow it. The others always run on the simulator."""


@pytest.fixture(scope="session")
def model_folder():
    files = ["*.json", "*.txt", "model.safetensors"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return os.environ.get("MODEL_FOLDER") or snapshot_download(name, allow_patterns=files)


@pytest.fixture
def run(tmp_path, model_folder):
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    record = tmp_path / "jitccl-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: jitccl\nVersion: 0\n")
    groups = project["entry-points"].items()
    (record / "entry_points.txt").write_text(
        "".join(f"[{group}]\njitccl = {it['jitccl']}\n" for group, it in groups)
    )
    common = {
        "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}",
        "MODEL_FOLDER": model_folder,
        "JITCCL_WORKSPACE_SIZE": "4M",
        "JITCCL_TIMEOUT": "60s",
        # The checks catch a failure themselves, so the watchdog must not end the process first.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "JITCCL_PLUGIN": "on",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }

    simulated = {"VLLM_TARGET_DEVICE": "cpu"}
    # These all-reduces are not for ranks that share a GPU.
    on_gpu = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}

    def start(script, check, world=2, status=0, device="sim:sm90", **variables):
        command = [sys.executable, HERE / script, check, f"file://{tmp_path}/store{world}"]
        environment = os.environ | common | (simulated if device.startswith("sim") else on_gpu)
        environment |= {"JITCCL_DEVICE": device, **variables}
        # SGLang's own engine starts its ranks itself.
        count = 1 if script == "in_sglang_model.py" else world
        logs = [tmp_path / f"log{rank}" for rank in range(count)]
        ranks = [
            subprocess.Popen(
                [*command, str(rank), str(world)],
                env=environment,
                stdout=log.open("w"),
                stderr=subprocess.STDOUT,
            )
            for rank, log in enumerate(logs)
        ]
        try:
            assert ranks[0].wait(900) == status, "".join(log.read_text() for log in logs)
            for rank, log in zip(ranks[1:], logs[1:], strict=True):
                assert rank.wait(60) == 0, log.read_text()
        finally:
            for rank in ranks:
                rank.kill()
        return logs[0].read_text()

    return start


@in_both
def test_the_plugin_does_the_work_and_says_so(run, engine):
    log = run(f"in_{engine}.py", "with_plugin")
    assert log.count("jitccl: group tp:0 on ") == 1
    assert "uses jitccl for all-reduce, all-gather and reduce-scatter\n" in log


@in_both
def test_installing_alone_changes_nothing(run, engine):
    assert "jitccl: " not in run(f"in_{engine}.py", "without_plugin", JITCCL_PLUGIN="")


@in_both
def test_another_release_is_told_so_and_runs_as_without_the_plugin(run, engine, tmp_path):
    record = tmp_path / f"{engine}-9.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {engine}\nVersion: 9.1.0\n")
    log = run(f"in_{engine}.py", "without_plugin")
    assert "runs without jitccl, whose plugin is for release" in log and "not 9.1.0" in log


@in_both
def test_the_engine_keeps_the_sizes_at_which_it_is_faster(run, engine):
    lines = run(f"in_{engine}.py", "engine_is_faster").splitlines()
    assert [it.count(" below 0.015625 MiB") for it in lines if "group tp:0" in it] == [3]


@in_both
def test_a_batch_invariant_engine_keeps_no_size_and_its_own_norm(run, engine):
    assert " below " not in run(f"in_{engine}.py", "batch_invariant", VLLM_BATCH_INVARIANT="1")


@in_both
def test_sleep_gives_the_memory_back(run, engine):
    assert "keeps its memory" not in run(f"in_{engine}.py", "sleep")


@in_both
def test_a_worker_ends_when_a_peer_has_died(run, engine):
    watching = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    log = run(f"in_{engine}.py", "peer_dies", status=-signal.SIGABRT, **watching)
    assert "rank 0 of a process group ends" in log and "rank 1" in log


@in_both
def test_a_graph_copies_nothing_outlasts_sleep_and_serves_no_token_after_an_abort(run, engine):
    log = run(f"in_{engine}_graphs.py", "sleep_and_abort", device=DEVICE, JITCCL_LOG="warning")
    assert "jitccl: group tp:0 on " in log and log.count("Tokens were handed on.") == 3
    assert "copies its buffers" not in log and "keeps its memory" not in log


@in_both
def test_a_graph_serves_no_token_after_a_peer_has_died(run, engine):
    watching = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    log = run(f"in_{engine}_graphs.py", "peer_dies", 2, -signal.SIGABRT, DEVICE, **watching)
    assert log.count("Tokens were handed on.") == 1
    assert "rank 0 of a process group ends" in log and "rank 1" in log


@in_both
@pytest.mark.skipif(DEVICE.startswith("sim"), reason="needs a GPU")
def test_a_graph_works_after_start_up_has_timed_nccl(run, engine):
    nccl = {"ENGINE_BACK_END": "nccl", "VLLM_DISABLE_PYNCCL": "0", "JITCCL_WORKSPACE_SIZE": "64M"}
    log = run(f"in_{engine}_graphs.py", "check_a_step", device=DEVICE, **nccl)
    assert "jitccl: group tp:0 on " in log and log.count("Tokens were handed on.") == 1


@pytest.mark.parametrize("check", ["norms", "fp8_by_operators", "fp8_by_kernels"])
def test_vllms_compiler_gives_the_work_to_one_kernel(run, check):
    run("in_vllm_compiler.py", check)


@in_both
def test_a_model_on_three_ranks_writes_what_it_writes_on_one(run, engine, tmp_path):
    results = []
    for world in (1, 3):
        path = tmp_path / f"result{world}.json"
        log = run(f"in_{engine}_model.py", "generate", world, RESULT=str(path))
        assert ("group tp:0 has one rank" in log) == (world == 1)
        results.append(json.loads(path.read_text()))
    assert log.count("The step made the expected calls.") >= 24
    alone, together = results
    assert "Paris" in alone["text"] and together["text"] == alone["text"]
    assert together["scores"] == pytest.approx(alone["scores"], abs=1e-3)


def test_the_adapter_of_the_manual_works_in_vllms_own_communicator(run):
    run("in_vllm.py", "with_adapter", JITCCL_PLUGIN="")

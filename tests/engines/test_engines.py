"""Starts each engine's checks on two ranks, with the entry points that a wheel would have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent


@pytest.fixture
def run(tmp_path):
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
        "JITCCL_DEVICE": "sim:sm90",
        "JITCCL_WORKSPACE_SIZE": "4M",
        "JITCCL_TIMEOUT": "60s",
        # The checks catch a failure themselves, so the watchdog must not end the process first.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }

    def start(script, check, **variables):
        command = [sys.executable, HERE / script, check, f"file://{tmp_path}/store"]
        environment = os.environ | common | variables
        logs = [tmp_path / f"log{rank}" for rank in range(2)]
        ranks = [
            subprocess.Popen(
                [*command, str(rank)],
                env=environment,
                stdout=log.open("w"),
                stderr=subprocess.STDOUT,
            )
            for rank, log in enumerate(logs)
        ]
        try:
            for rank, log in zip(ranks, logs, strict=True):
                assert rank.wait(400) == 0, log.read_text()
        finally:
            for rank in ranks:
                rank.kill()
        return logs[0].read_text()

    return start


@pytest.mark.parametrize("script", ["in_vllm.py", "in_sglang.py"])
def test_the_plugin_does_the_work_and_says_so(run, script):
    log = run(script, "with_plugin", JITCCL_PLUGIN="on")
    assert "jitccl: group tp:0 on " in log and "uses jitccl for all-reduce" in log


@pytest.mark.parametrize("script", ["in_vllm.py", "in_sglang.py"])
def test_installing_alone_changes_nothing(run, script):
    assert "jitccl: " not in run(script, "without_plugin")


def test_the_adapter_of_the_manual_works_in_vllms_own_communicator(run):
    run("in_vllm.py", "with_adapter")

"""Compiles or runs the code in the README and in docs/, and follows their links."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import needs_simulator

pytestmark = needs_simulator
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INCLUDES = [f"-I{ROOT}/runtime/include", f"-I{ROOT}/jit/include"]
JITCCL = [sys.executable, "-m", "jitccl"]

# What the fragments take for granted.
CPP_CONTEXT = """
#include <jitccl/jitccl.hpp>
extern jitccl::Communicator comm;
extern jitccl::Buffer buffer;
extern jitccl::Stream stream;
extern void *input, *output, *in, *out, *weight, *residual, *bias, *x, *y, *h, *w1, *w2, *b1;
extern std::size_t count, tokens, hidden, model, world, m, n, k;
void my_gemm(const jitccl::Chunk&);
"""
C_CONTEXT = "#include <stdio.h>\nextern void *input, *output, *stream;\nextern size_t count;\n"


def blocks(language):
    found = [
        match[2]
        for page in PAGES
        for match in re.finditer(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)
        if match[1] == language
    ]
    assert found
    return found


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def as_functions(fragments, returns):
    text = ""
    for number, fragment in enumerate(fragments):
        includes = "".join(re.findall(r"^#include.*\n", fragment, re.M))
        body = re.sub(r"^#include.*\n", "", fragment, flags=re.M)
        text += f"{includes}{returns} fragment{number}(void) {{\n{body}}}\n"
    return text


def test_host_code_compiles():
    fragments = [text for text in blocks("cpp") if "JITCCL_ENTRY" not in text]
    compiler = "mpicxx"
    if subprocess.run(["sh", "-c", "command -v mpicxx"], capture_output=True).returncode != 0:
        compiler, fragments = "c++", [text for text in fragments if "mpi.hpp" not in text]
    check = ["-fsyntax-only", *INCLUDES, "-x"]
    source = CPP_CONTEXT + as_functions(fragments, "void")
    run(compiler, "-std=c++20", "-DOMPI_SKIP_MPICXX", *check, "c++", "-", input=source)
    source = C_CONTEXT + as_functions(blocks("c"), "int")
    run("cc", "-Werror=implicit-function-declaration", *check, "c", "-", input=source)


def test_device_code_compiles():
    warm = [*JITCCL, "warm", "--arch=sim:sm90", "--dtype=f32", "--world=2"]
    (kernel,) = [text for text in blocks("cpp") if "JITCCL_ENTRY" in text]
    run(*warm, "--kernel=-", input=kernel)
    for epilogue in re.findall(r'R"\((.*?)\)"', "".join(blocks("cpp")), re.S):
        run(*warm, "--op=all_reduce", "--algo=push", "--reduce=sum", "--epilogue=-", input=epilogue)


def test_python_runs(tmp_path):
    pytest.importorskip("torch")
    # Stand-ins for the modules of vLLM that a fragment names.
    package = tmp_path / "vllm" / "distributed" / "device_communicators"
    package.mkdir(parents=True)
    (package / "custom_all_reduce.py").touch()
    script = tmp_path / "manual.py"
    script.write_text("\n".join(blocks("python")))
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    run(sys.executable, script, env=os.environ | place)


def test_tuning_files_are_read(tmp_path):
    whole, part = blocks("json")
    tuning = json.loads(whole)
    tuning["profiles"][0]["operations"] |= json.loads(f"{{{part}}}")
    (tmp_path / "tuning.json").write_text(json.dumps(tuning))
    explain = [*JITCCL, "explain", "--arch=sm90", f"--tuning-file={tmp_path}/tuning.json", "--json"]
    for call in (["--bytes=8K"], ["--op=all_gather_gemm", "--shape=512x6144x12288"]):
        assert json.loads(run(*explain, *call))["source"] == "tuning file"


def test_commands_name_files_and_options_that_exist():
    """Those that only print are run. The others need a GPU, or minutes."""
    helps = {}
    for line in "".join(blocks("sh") + blocks("dockerfile")).splitlines():
        words = shlex.split(line, comments=True)
        for word in words:
            assert not word.startswith("tools/") or (ROOT / word).exists(), line
        starts = [i for i, word in enumerate(words[:-1]) if word in ("jitccl", "build/bin/jitccl")]
        if not starts:
            continue
        arguments = words[starts[-1] + 1 :]
        command = arguments[0]
        if command not in helps:
            helps[command] = run(*JITCCL, command, "--help")
        for option in (word for word in arguments if word.startswith("--")):
            assert option in helps[command], line
        if command in ("explain", "show") and "--epilogue" not in arguments:
            run(*JITCCL, *arguments)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)\n]*)\)(?! *\{)", prose(page)):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def prose(page):
    return re.sub(r"```.*?```|`\[[^`]*`", "", page.read_text(), flags=re.S)


def test_the_chart_is_that_of_the_recorded_benchmark(tmp_path):
    record = (ROOT / "docs" / "all-reduce.json").read_text()
    table = run(sys.executable, ROOT / "tools/benchmarks/chart.py", tmp_path / "svg", input=record)
    assert (tmp_path / "svg").read_text() == (ROOT / "docs" / "all-reduce.svg").read_text()
    for row in table.splitlines()[:-1]:
        assert row in (ROOT / "docs" / "performance.md").read_text()

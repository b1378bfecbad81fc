"""In CI, a test that cannot run for lack of a package fails."""

import os
import subprocess
import sys
from pathlib import Path

from ranks import needs_simulator


@needs_simulator
def test_only_the_device_may_skip_a_test_in_ci(tmp_path):
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('absent')\n")
    (tmp_path / "test_parts.py").write_text(
        "import pytest, ranks\n"
        "def test_package(): pytest.importorskip('absent')\n"
        "@ranks.needs_gpu\n"
        "def test_gpu(): pass\n"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "pytest", "-pconftest", "--continue-on-collection-errors"]

    def summary(ci):
        environment = os.environ | {"CI": ci, "PYTHONPATH": paths}
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return run.stdout.splitlines()[-1]

    assert " 3 skipped in" in summary("")
    assert " 1 failed, 1 skipped, 1 error in" in summary("true")

import os

import pytest

import ranks
from ranks import DEVICE_REASONS


def fail_if_skipped(report):
    """In CI a skip would hide a broken set-up, so only the kind of device may cause one."""
    if report.skipped and os.environ.get("CI"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in DEVICE_REASONS:
            report.outcome = "failed"
            report.longrepr = f"skipped in CI: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


def pool_of(serve, world, tmp_path_factory):
    pytest.importorskip("torch")
    pool = ranks.Processes(serve, world, tmp_path_factory.mktemp("ranks") / "store")
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    yield from pool_of(ranks.serve_communicator, ranks.WORLD, tmp_path_factory)


@pytest.fixture(scope="session")
def back_end(tmp_path_factory):
    yield from pool_of(ranks.serve_back_end, ranks.BACK_END_WORLD, tmp_path_factory)

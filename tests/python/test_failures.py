"""Ranks that die, stop or are interrupted, as processes. Their deadline is an hour unless it is the
subject, so a wait that nothing else ends fails the test."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jitccl
from ranks import needs_simulator
from tensors import needs_device

pytestmark = needs_device
PATIENCE = 120


class Rank(subprocess.Popen):
    def __init__(self, scenario, group, rank, variables):
        command = [sys.executable, Path(__file__).with_name("scenarios.py"), scenario, group]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # A process group of its own lets `end` reach the rank's children.
        super().__init__(
            [*command, str(rank)],
            **pipes,
            text=True,
            env=os.environ | variables,
            start_new_session=True,
        )

    def expect(self, word):
        line = self.stdout.readline()
        assert line == word + "\n", line or self.stderr.read()

    def go_on(self):
        print(file=self.stdin, flush=True)

    def finish(self):
        """Returns what is left of its standard error."""
        self.wait()
        errors = self.stderr.read()
        assert self.returncode == 0, errors
        return errors

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


@pytest.fixture
def start(tmp_path):
    ranks = []

    def start(scenario, **variables):
        group = jitccl.Communicator.unique_group()
        variables["TMPDIR"] = str(tmp_path)
        ranks.extend(Rank(scenario, group, rank, variables) for rank in range(2))
        return ranks

    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("a rank hangs"))
    signal.alarm(PATIENCE)
    yield start
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    for rank in ranks:
        with rank:
            rank.end()


@pytest.mark.parametrize(
    "scenario",
    [
        "interrupted_in_set_up",
        "interrupted_on_the_host",
        "interrupted_in_a_kernel",
        "interrupted_before_the_wait",
        "going_on_after_an_interrupt",
        "closing_one_of_two_after_a_failure",
        "as_a_forked_worker",
        "with_a_handler_of_its_own",
        "closed_by_another_thread",
        "forking",
        "ending_with_daemon_threads",
        "with_a_bad_option_on_one_rank",
    ],
)
def test_both_ranks_end_well(start, scenario):
    for rank in start(scenario):
        rank.finish()


def test_a_dead_rank_is_named_though_its_child_lives_on(start):
    survivor, victim = start("killed_with_a_child_alive")
    survivor.finish()
    assert victim.wait() == -signal.SIGKILL


@pytest.mark.parametrize("scenario", ["killed_unnoticed", "killed_while_an_exception_is_raised"])
def test_a_failure_that_nobody_collects_is_printed_once_as_it_happens(start, scenario):
    survivor, _ = start(scenario)
    assert any("lost rank 1" in line for line in survivor.stderr)
    survivor.go_on()
    assert "lost rank 1" not in survivor.finish()


def test_the_log_can_be_turned_off(start):
    survivor, victim = start("killed_while_an_exception_is_raised", JITCCL_LOG="off")
    victim.wait()
    time.sleep(2)
    survivor.go_on()
    assert "rank" not in survivor.finish()


def test_time_for_which_the_job_is_suspended_does_not_count(start):
    ranks = start("suspended")
    for _ in ("in a kernel", "on the host"):
        for rank in ranks:
            rank.expect("ready")
        time.sleep(0.2)
        for number, pause in ((signal.SIGSTOP, 3.5), (signal.SIGCONT, 0.2)):
            for rank in ranks:
                rank.send_signal(number)
            time.sleep(pause)
        ranks[1].go_on()
    for rank in ranks:
        rank.finish()


def test_abort_ends_the_wait_for_a_stopped_peer_in_close(start):
    closing, stopped = start("aborted_while_closing")
    stopped.expect("stopping")
    os.waitpid(stopped.pid, os.WUNTRACED)
    closing.go_on()
    assert "closing before a late peer" in closing.finish()


def test_a_rank_that_is_stopped_in_a_compile_gets_no_allowance_for_it(start):
    waiting, stopped = start("stopped_in_a_compile")
    waiting.expect("failed")
    stopped.end()
    waiting.finish()


@needs_simulator
def test_after_a_failure_nothing_is_written_once_close_has_returned(start):
    waiting, stopped = start("stopped_in_the_midst_of_a_call")
    waiting.expect("failed")
    time.sleep(2.5)
    stopped.send_signal(signal.SIGCONT)
    for rank in (stopped, waiting):
        rank.go_on()
        rank.finish()


@needs_simulator
def test_closing_long_before_a_peer_leaks_nothing(start):
    early, late = start("closed_long_before_the_peer")
    early.expect("closed")
    late.go_on()
    early.finish()
    late.finish()

"""What is quoted from a dead rank's stderr. torch's lines are shortened from real ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch_agent.diagnosis.failures.native_errors import find_fatal_error
from safelaunch_agent.model.error_kinds import kind_of_error
from safelaunch_agent.model.gpu_faults import GpuFault, in_native_output
from safelaunch_agent.model.incidents import Cause

ASSERT = """step 7
Indexing.cu:1553: indexSelect: block: [0,0,0], thread: [3,0,0] Assertion `srcIndex < size` failed.
terminate called after throwing an instance of 'c10::DistBackendError'
  what():  [PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with \
exception: CUDA error: device-side assert triggered
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Exception raised from query at CUDAEvent.h:111 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation) + 0x9d (0x7f0c4d4b460d in libc10.so)
"""
TIMEOUT = """[rank0]:[E1226 06:19:18.687073382 ProcessGroupNCCL.cpp:741] [PG GUID 0(default_pg) \
Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE)
"""
NEW_CLASS = "[rank0]:[E1231 00:48:53.461694249 WorkNCCL.cpp:379] [TC][rank=0][name=0] {}\n"
ABORTING = "Aborting process on rank 0 due to "
FAULTHANDLER = """Fatal Python error: Aborted

Current thread 0x00007f (most recent call first):
  File "train.py", line 3 in <module>

Extension modules: torch._C (total: 1)
"""
SURVIVED = "caught CUDA out of memory, trying a smaller batch\n" + "step\n" * 9


def test_a_kernels_assert_is_quoted_with_its_own_line():
    words = find_fatal_error(ASSERT, -6)
    assert words.text == "was killed by SIGABRT: CUDA error: device-side assert triggered"
    assert [each[:16] for each in words.details] == ["Indexing.cu:1553"]


@pytest.mark.parametrize("returncode", [-6, -11, 134, 1])
def test_the_watchdogs_timeout_is_a_consequence_however_the_rank_then_ends(returncode):
    assert find_fatal_error(TIMEOUT + "dumping\n" * 20, returncode).kind is Cause.TIMED_OUT


@pytest.mark.parametrize(
    ("first", "reason", "kind", "words"),
    [
        (
            "Operation timed out after 4937 ms",
            "timeout - timeout watchdog detected operation timeout",
            Cause.TIMED_OUT,
            "Operation timed out after 4937 ms",
        ),
        (
            "CUDA error during end event query: CUDA error: device-side assert triggered",
            "error - timeout watchdog detected operation error",
            Cause.RANK_FAILED,
            "SIGABRT: CUDA error: device-side assert triggered",
        ),
        ("", "error - nccl hit async error: remote process exited", Cause.LOST_PEER, "exited"),
        ("", "error - nccl hit async error: timeout", Cause.TIMED_OUT, "error: timeout"),
        ("", "error - nccl hit async error: unhandled system error", Cause.RANK_FAILED, "m error"),
    ],
)
def test_the_words_of_nccls_new_class(first, reason, kind, words):
    lines = first, ABORTING + reason, "Waiting 15000ms for health check"
    found = find_fatal_error("".join(map(NEW_CLASS.format, lines)), -6)
    assert found.kind is kind and found.text.endswith(words)


def test_another_librarys_timeout_is_the_ranks_own_failure():
    assert kind_of_error("error: Operation timed out after 30000 ms") is Cause.RANK_FAILED
    assert kind_of_error("RuntimeError: NCCL operation timed out") is Cause.TIMED_OUT


@pytest.mark.parametrize("after", ["", FAULTHANDLER, "run.sh: line 3:   71 Aborted  python x\n"])
def test_what_follows_the_complaint_is_passed_over(after):
    words = find_fatal_error(f"step 7\r\nfree(): invalid pointer\r\n{after}", 134)
    assert words.text == "exited with code 134: free(): invalid pointer"


@pytest.mark.parametrize(("stderr", "returncode"), [(SURVIVED, -11), (ASSERT, -9), (ASSERT, 3)])
def test_words_that_did_not_kill_it_are_not_quoted(stderr, returncode):
    assert find_fatal_error(stderr, returncode) is None


def test_a_fault_of_the_hardware_goes_before_what_it_causes():
    both = "an illegal memory access\nCUDA error: uncorrectable ECC error encountered"
    assert in_native_output(both) is GpuFault.FAULTY_MEMORY
    assert in_native_output("out of range") is None


@given(st.text(), st.sampled_from(["what():  ", "terminate called ", ""]))
def test_a_ranks_text_stays_text(text, start):
    if words := find_fatal_error(f"{start}x{text}\x1b[2J", -6):
        assert "".join((words.text, *words.details)).isprintable()

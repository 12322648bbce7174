"""Finds, at the end of a dead rank's stderr, what CUDA, NCCL or C++ gave as the reason."""

import re
import signal

from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.error_kinds import kind_of_error
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import ScriptError
from safelaunch_agent.model.wording import describe_end, exit_code, printable

CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
LONGEST_QUOTE = 300
LAST_LINES = 5  # a line that the process has outlived for longer is not what killed it

# Each of these dooms the process, though torch may print and wait for a minute before the end.
VERDICTS = re.compile(
    r"(?:watchdog thread terminated with exception|raised the following async exception): (.+)"
    r"|(Watchdog caught collective operation timeout.*|ProcessGroupNCCL's watchdog got stuck[^.]*)"
    r"|what\(\): +(?:.*watchdog thread terminated with exception: )?(.+)"
    # NCCL's new class. What it gives as the reason for its abort may only point to these.
    r"|\[TC\].*(?:(Operation timed out after \d+ ms)|CUDA error during \w+ event query: (.+)"
    r"|Aborting process on rank \d+ due to error - (?!timeout watchdog)(.+))"
)
COMPLAINTS = re.compile(
    r"terminate called|Assertion .*failed|Check failed|Fatal Python error|panicked at|LLVM ERROR"
    r"|OMP: Error|double free|corrupted |(malloc|free|realloc|munmap_chunk)\(\): |\*\*\* .* \*\*\*"
    r"|pure virtual|NCCL WARN|CUDA error|Cuda failure"
    r"|HIP (error|failure)|by GPU node-|HSA_STATUS_ERROR"
)
# Stacks of C++ and of faulthandler, and what a shell says of a child that crashed.
NOISE = re.compile(
    r"\s*$|frame #|#\d+ |\s+File \"|\s+<no Python frame>|(Current t|T)hread 0x|Extension modules:"
    r"|Fatal Python error: (Aborted|Segmentation|Bus|Illegal|Floating)"
    r"|(.*: line \d+: +\d+ )?(Aborted|Segmentation fault|Bus error)( |$)"
)
KERNELS_ASSERT = re.compile(r"^.*block: \[.*Assertion .* failed.*", re.MULTILINE)
GROUPS_TAG = re.compile(r"\[(PG |Rank )[^\]]*\] ?")


def find_fatal_error(stderr: str, returncode: int) -> ScriptError | None:
    """Beneath a shell a crash is an exit code, so the two are treated alike."""
    lines = [line for line in stderr.splitlines() if not NOISE.match(line)]
    text, end = "\n".join(lines), describe_end(returncode)
    crashed = exit_code(returncode) - 128 in CRASHES
    if verdicts := list(VERDICTS.finditer(text)):
        last = verdicts[-1]
        words, passage = last[last.lastindex or 0], text[last.start() :]
        kind = kind_of_error(passage)
        if crashed or kind is Cause.TIMED_OUT:
            asserts = KERNELS_ASSERT.findall(text)[-1:] if "device-side" in words else []
            more = [gpu_faults.telling_line(passage), *asserts]
            details = tuple(_quote(each) for each in more if each and words not in each)
            fault = gpu_faults.in_native_output("\n".join((words, *details)))
            return ScriptError(f"{end}: {_quote(words)}", kind, details=details, gpu_fault=fault)
    if not crashed:
        return None
    if complaints := [line for line in lines[-LAST_LINES:] if COMPLAINTS.search(line)]:
        fault = gpu_faults.in_native_output(complaints[-1])
        return ScriptError(f"{end}: {_quote(complaints[-1])}", gpu_fault=fault)
    if lines and exit_code(returncode) == 128 + signal.SIGABRT:
        return ScriptError(end, details=(f"its last line of output: {_quote(lines[-1])}",))
    return None


def _quote(line: str) -> str:
    return printable(GROUPS_TAG.sub("", line).strip()[:LONGEST_QUOTE])

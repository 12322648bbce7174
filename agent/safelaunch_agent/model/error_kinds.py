"""Tells whose doing an error is: the script's own, a peer's, or that of something outside.

It goes by an exception's type and number, since a script's own error may have any words. Only torch
leaves no choice but to read its message. Types are known by name, so that no library has to be
imported, and so that the same rule serves an exception that is left only as a printed traceback.
"""

import errno
import re
from collections.abc import Iterable

from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.patterns import lazy

LOST_PEER_ERRORS = lazy(
    r"gloo/transport.*(Connection closed by|Connection reset by|Read error|Broken pipe|writev)"
    r"|Application timeout caused pair closure"
    r"|DistNetworkError(?!.*failed to listen)|ncclRemoteError|remote process exited",
    re.DOTALL,
)

TIMEOUT_ERRORS = lazy(
    r"gloo/transport.*Timed out waiting|collective operation timeout|monitoredBarrier"
    r"|DistStoreError.*(wait timeout|Timed out|Socket Timeout)"
    r"|store->get\(.*got error: (wait timeout|Socket Timeout)|NCCL communicator was aborted"
    r"|NCCL [^\n]{0,60}timed out|\[TC\][^\n]*Operation timed out after|async error: timeout"
    r"|Wait timeout|^RuntimeError: Socket Timeout",
    re.DOTALL,
)

# By their source files, types and prose. A script's own paths and keys may have the name too.
BACKENDS_ERRORS = lazy(
    r"gloo/[\w/]+\.(cc|h)\b|gloo::|ProcessGroup(Gloo|NCCL)|DistBackendError|nccl[A-Z]\w+Error"
    r"| (Gloo|NCCL|nccl) "
)
# The network or the storage has failed. torch raises these as a bare RuntimeError.
GLOOS_TRANSPORT_ERRORS = lazy(
    r"gloo/transport.*(refused|unreachable|No route|timed out|[Cc]onnect timeout)|connectFullMesh"
)
STORAGE_ERRORS = lazy(
    r"PytorchStreamWriter failed writing|DataLoader timed out after"
    r"|open file failed with strerror: (Stale file|Input/output|Transport endpoint)"
)
TYPES = lazy(
    r"(Connect|Connection(Refused|Reset|Aborted)?|Disconnected|BrokenPipe|IncompleteRead|Transport"
    r"|Timeout|ServiceUnavailable|gaierror|SSLEOF|ContentTooShort)(Error|Exception|Expired)?$"
)
ERRNOS = {
    *(errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.EIO, errno.EREMOTEIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.ECOMM),
    *(errno.ENOLINK, errno.ENOLCK, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT),
}
ERRNO = lazy(r"\[Errno (\d{1,3})\]|\(os error (\d{1,3})\)")  # Python's form, and Rust's

HTTP_TYPES = lazy(r"(HTTP|HTTPStatus|Response|Client|Server)Error$")
# A message's first status. botocore gives S3's name for it.
HTTP_STATUS = lazy(r"(?<![^ '(])[45]\d\d\b(?!-)|\((SlowDown|InternalError|ServiceUnav\w+)\)")
ASKS_FOR_PATIENCE = ("408", "429")

TORCHS_TYPES = ("RuntimeError", "torch.")
TORCHS_WORDS = (GLOOS_TRANSPORT_ERRORS, STORAGE_ERRORS)

# Every language passes the C library's words on. torch has its own for a batch's descriptor.
RUN_OUT = {
    "No space left on device": errno.ENOSPC,
    "Disk quota exceeded": errno.EDQUOT,
    "Too many open files": errno.EMFILE,
    "received 0 items of ancdata": errno.EMFILE,
}
RANK_NAMED = lazy(r"\b(?:rank|process) (\d{1,7})\b|\bthis (?:rank|process)\b", re.IGNORECASE)

# A distributed checkpoint raises the errors of these ranks on all.
RELAYED = lazy(r"CheckpointException ranks:dict_keys\(\[([\d, ]+)")
MOST_RELAYED = 256

# A traceback's innermost frame, and the exception's line below it.
RAISED = lazy(r'^  File "(.*)", line .*\n(?:   .*\n)*([\w.]+)(.*)', re.MULTILINE)
GROUPS_MARGIN = lazy(r"^ *\| ", re.MULTILINE)


def kind_of_error(text: str) -> Cause:
    """Only torch's own errors about its peers are consequences."""
    if TIMEOUT_ERRORS.search(text):
        return Cause.TIMED_OUT
    return Cause.LOST_PEER if LOST_PEER_ERRORS.search(text) else Cause.RANK_FAILED


def what_ran_out(text: str) -> int | None:
    return next((number for words, number in RUN_OUT.items() if words in text), None)


def ranks_named(message: str) -> tuple[int | None, ...]:
    """Up to three, which is enough to tell a comparison of two."""
    named = (int(each) if each else None for each in RANK_NAMED.findall(message))
    return tuple(dict.fromkeys(named))[:3]


def ranks_relayed(message: str) -> tuple[int, ...]:
    listed = "".join(RELAYED.findall(message)[:1])
    return tuple(map(int, re.findall(r"\d{1,7}", listed)))[:MOST_RELAYED]


def is_from_outside(types: Iterable[str], line: str, raised_in: str) -> bool:
    """Of one exception: the names of its type and of its bases, its line, and its frame's file."""
    # The loss of a rank's worker or peer only follows from what has ended that one.
    if "/multiprocessing/" in raised_in or kind_of_error(line) is not Cause.RANK_FAILED:
        return False
    number, status = ERRNO.search(line), HTTP_STATUS.search(line)
    is_busy = status and (status[0] in ASKS_FOR_PATIENCE or not status[0].startswith("4"))
    return (
        any(TYPES.search(each) or (is_busy and HTTP_TYPES.search(each)) for each in types)
        or (number is not None and int(number[1] or number[2]) in ERRNOS)
        or (line.startswith(TORCHS_TYPES) and any(each.search(line) for each in TORCHS_WORDS))
    )


def any_from_outside(tracebacks: str) -> bool:
    raised = RAISED.findall(GROUPS_MARGIN.sub("", tracebacks))
    return any(is_from_outside([kind], kind + words, file) for file, kind, words in raised)

"""Tells torch's errors about a peer, a timeout or the network from a rank's own failure."""

import re

from safelaunch_agent.model.incidents import Cause

LOST_PEER_ERRORS = re.compile(
    r"gloo/transport.*(Connection closed by|Connection reset by|Read error|Broken pipe|writev)"
    r"|Application timeout caused pair closure"
    r"|DistNetworkError(?!.*failed to listen)|ncclRemoteError|remote process exited",
    re.DOTALL,
)

TIMEOUT_ERRORS = re.compile(
    r"gloo/transport.*Timed out waiting|collective operation timeout|monitoredBarrier"
    r"|DistStoreError.*(wait timeout|Timed out|Socket Timeout)"
    r"|store->get\(.*got error: (wait timeout|Socket Timeout)|NCCL communicator was aborted"
    r"|NCCL [^\n]{0,60}timed out|\[TC\][^\n]*Operation timed out after|async error: timeout"
    r"|Wait timeout|^RuntimeError: Socket Timeout",
    re.DOTALL,
)

# The network or the storage has failed. torch raises these as a bare RuntimeError.
GLOOS_TRANSPORT_ERRORS = re.compile(
    r"gloo/transport.*(refused|unreachable|No route|timed out|[Cc]onnect timeout)|connectFullMesh"
)
STORAGE_ERRORS = re.compile(
    r"PytorchStreamWriter failed writing|DataLoader timed out after"
    r"|open file failed with strerror: (Stale file|Input/output|Transport endpoint)"
)


def kind_of_error(text: str) -> Cause:
    """Only torch's own errors about its peers are consequences."""
    if TIMEOUT_ERRORS.search(text):
        return Cause.TIMED_OUT
    return Cause.LOST_PEER if LOST_PEER_ERRORS.search(text) else Cause.RANK_FAILED

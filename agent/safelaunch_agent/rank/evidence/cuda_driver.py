"""Readies a thread of ours for CUDA. ctypes releases the GIL, so a busy driver holds only us up."""

import ctypes
import time

RELAXED_CAPTURE_MODE = 2
NO_TIMING = 2
PROMPT = 0.05
QUERIES = 3  # one slow answer may be the scheduler's doing


def join_a_context() -> bool:
    """False if there is none. Left alone, a thread's first call would make one on GPU 0."""
    driver, runtime = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    runtime.cudaGetDeviceCount(ctypes.byref(count))
    for device in range(count.value):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value and runtime.cudaSetDevice(device) == 0:
            # In the default mode, our queries would spoil another thread's graph capture.
            mode = ctypes.c_int(RELAXED_CAPTURE_MODE)
            return bool(runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0)
    return False


def answers_promptly() -> bool:
    """Tries what torch's dump will do with the GIL held: to query an event."""
    runtime, event = ctypes.CDLL(None), ctypes.c_void_p()
    if runtime.cudaEventCreateWithFlags(ctypes.byref(event), NO_TIMING):
        return False
    try:
        for _ in range(QUERIES):
            began = time.monotonic()
            runtime.cudaEventQuery(event)
            if time.monotonic() - began < PROMPT:
                return True
        return False
    finally:
        runtime.cudaEventDestroy(event)

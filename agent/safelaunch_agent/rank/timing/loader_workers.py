"""Lets the agent sample a loader's worker, through a thread that otherwise never wakes.

A signal was rejected: it would cut the worker's system calls short, and faulthandler may crash on a
stack that is changing. All workers of a rank read one named pipe, and each byte asks for a sample.
"""

import _thread
import contextlib
import os
import time
from types import BuiltinFunctionType

import msgspec

from safelaunch_agent.model.stacks import stack_of_child
from safelaunch_agent.rank import background
from safelaunch_agent.rank.descriptors import OwnDescriptor
from safelaunch_agent.rank.evidence import live_frames

MILLISECOND = 0.001  # a byte's value is the pause before its sample, in these


def serve(requests_file: str, samples_file: str) -> None:
    if not isinstance(_thread.start_new_thread, BuiltinFunctionType):
        return  # gevent's would run on the worker's own thread, and block it
    main = _thread.get_ident()
    with contextlib.suppress(OSError, RuntimeError):  # it has outlived its job, or has no room
        requests = OwnDescriptor(os.open(requests_file, os.O_RDWR | os.O_CLOEXEC))
        background.start_thread(lambda: _answer(requests, samples_file, main))


def _answer(requests: OwnDescriptor, samples_file: str, main: int) -> None:
    with contextlib.suppress(Exception):  # the worker must not suffer for our trouble
        while requests.is_intact and (request := os.read(requests.number, 1)):
            time.sleep(request[0] * MILLISECOND)
            stack = stack_of_child(live_frames.frames_of(live_frames.stack_of(main)))
            with open(samples_file, "ab", buffering=0) as samples:
                samples.write(msgspec.json.encode(stack.frames if stack else ()) + b"\n")

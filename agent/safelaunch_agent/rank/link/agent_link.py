"""The rank's end of the socket to its agent. Any thread sends; the one that beats receives."""

import _thread
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

import msgspec

from safelaunch_agent.model.rank_messages import (
    GaveUp,
    OrderMessage,
    RankConfig,
    RankMessage,
    RankNews,
)
from safelaunch_agent.rank import background
from safelaunch_agent.rank.link.zmtp import Connection

SLOW, REPLY_TIMEOUT = 1.0, 5.0


class _Call:
    def __init__(self) -> None:
        self.reply: OrderMessage | None = None
        self.unanswered = _thread.allocate_lock()
        self.unanswered.acquire()


class AgentLink:
    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._pid = os.getpid()
        self._lock = _thread.RLock()  # a signal handler may send amid another message
        self._encode = msgspec.msgpack.encode
        self._decode = msgspec.msgpack.Decoder(OrderMessage).decode
        self._serials = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._connection = Connection(config.agent_socket)
        self.is_open = True
        os.register_at_fork(after_in_child=self._disown)

    @property
    def inherited(self) -> bool:
        """True in a forked child, which must never speak or wait as its parent."""
        return os.getpid() != self._pid

    def post(self, report: RankNews, serial: int = 0) -> None:
        """It gets out even if the caller goes on to hold the GIL."""
        if self.inherited or not self.is_open:
            return
        with self._lock, self.giving_up_on_error(OSError):
            self._send(report, serial)

    def _send(self, report: RankNews, serial: int = 0) -> None:
        config = self._config
        message = RankMessage(config.attempt, config.local_rank, self._pid, report, serial)
        self._connected().send(self._encode(message))

    def call(
        self, report: RankNews, timeout: float = 0.0, if_slow: Callable[[], None] | None = None
    ) -> OrderMessage | None:
        """Waits until the agent has the report, so that the news of our exit cannot overtake it."""
        serial = next(self._serials)
        call = self._calls[serial] = _Call()
        try:
            self.post(report, serial)
            if self.is_open and not self.inherited and not call.unanswered.acquire(timeout=SLOW):
                if if_slow:
                    if_slow()
                call.unanswered.acquire(timeout=timeout + REPLY_TIMEOUT - SLOW)
            return call.reply
        finally:
            self._calls.pop(serial, None)

    def receive(self, timeout: float) -> list[OrderMessage]:
        """Hands replies to their callers, and returns the orders."""
        with self._lock:
            connection = self._connected()
        orders = []
        for message in map(self._decode, connection.receive(timeout)):
            if message.serial:
                self._answer(message.serial, message)
            else:
                orders.append(message)
        return orders

    def _answer(self, serial: int, reply: OrderMessage | None) -> None:
        if call := self._calls.pop(serial, None):
            call.reply = reply
            call.unanswered.release()

    def _connected(self) -> Connection:
        if self.is_open and not self._connection.is_intact:  # the script has closed it
            self._connection.close()
            self._connection = Connection(self._config.agent_socket)
        return self._connection

    @contextlib.contextmanager
    def giving_up_on_error(self, kind: type[Exception] = Exception) -> Iterator[None]:
        """The script must not suffer for our trouble. It runs on, and is watched from outside."""
        try:
            yield
        except kind as error:
            # An agent that has hung up is dead, and others have said so.
            if self.is_open and not isinstance(error, ConnectionError):
                text = f"it is watched only from outside from now on, after {error!r}"
                background.warn(self._config.rank, text)
                with self._lock, contextlib.suppress(OSError):
                    self._send(GaveUp())
            self.shut()

    def shut(self) -> None:
        """Wakes all who wait. The thread that receives then calls `close`."""
        self.is_open = False
        with contextlib.suppress(OSError):
            self._connection.wake_reader()
        for serial in list(self._calls):
            self._answer(serial, None)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _disown(self) -> None:
        self.is_open = False
        self._connection.close()

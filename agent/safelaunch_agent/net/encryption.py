"""Encrypts the control channel, and lets in only those who know the job's secret, if it has one."""

import hashlib
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from safelaunch_agent.net.channel import Reader, Socket, open_socket

ZAP_ADDRESS = "inproc://zeromq.zap.01"
STRETCHING = 5000


@dataclass(frozen=True)
class Keys:
    """What a node connects with."""

    heads_public: bytes = field(repr=False)
    own: bytes = field(repr=False)
    are_secret: bool = True

    @classmethod
    def from_secret(cls, secret: bytes) -> "Keys":
        server, client = _derive(secret)
        return cls(z85.decode(zmq.curve_public(server)), client)

    @classmethod
    def for_open_head(cls, public_key: str) -> "Keys":
        return cls(bytes.fromhex(public_key), zmq.curve_keypair()[1], are_secret=False)


@dataclass(frozen=True)
class HeadKeys:
    secret: bytes = field(repr=False)
    sealed_secret: str | None = None  # to hand out
    is_open: bool = False  # a node gets in without the secret too

    @property
    def public_key(self) -> str | None:
        """To hand out, for nodes that cannot work it out from the secret."""
        return Keys.from_secret(self.secret).heads_public.hex() if self.is_open else None


def secure_client(socket: Socket, keys: Keys) -> None:
    socket.curve_serverkey = keys.heads_public
    socket.curve_publickey = zmq.curve_public(keys.own)
    socket.curve_secretkey = keys.own


def secure_server(socket: Socket, keys: HeadKeys) -> Reader:
    """Without the allow-list, any client that knew the server's public key would get in."""
    server, client = _derive(keys.secret)
    allowed = z85.decode(zmq.curve_public(client))
    authenticator = open_socket(zmq.REP)
    authenticator.bind(ZAP_ADDRESS)

    def answer(request: list[zmq.Frame]) -> None:
        version, request_id, *_, mechanism, key = (frame.bytes for frame in request)
        status = b"200" if keys.is_open or (mechanism, key) == (b"CURVE", allowed) else b"400"
        authenticator.send_multipart([version, request_id, status, b"", b"", b""])

    socket.zap_domain = b"safelaunch"
    socket.curve_secretkey = server
    socket.curve_server = True
    return Reader(authenticator, answer)


def _derive(secret: bytes) -> tuple[bytes, bytes]:
    """The server's private key and the clients'. So the nodes need exchange nothing."""
    material = hashlib.pbkdf2_hmac("sha512", secret, b"safelaunch control channel", STRETCHING)
    return z85.encode(material[:32]), z85.encode(material[32:])

"""Encrypts the control channel, and lets in only those who know the job's secret."""

import hashlib
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from safelaunch_agent.net.channel import Reader, Socket, open_socket

ZAP_ADDRESS = "inproc://zeromq.zap.01"
STRETCHING = 5000


@dataclass(frozen=True)
class Keys:
    """Both follow from the secret, so the nodes need exchange nothing."""

    server: bytes = field(repr=False)
    client: bytes = field(repr=False)
    sealed_secret: str | None = None  # for the head to hand out

    @classmethod
    def from_secret(cls, secret: bytes, sealed: str | None = None) -> "Keys":
        material = hashlib.pbkdf2_hmac("sha512", secret, b"safelaunch control channel", STRETCHING)
        return cls(z85.encode(material[:32]), z85.encode(material[32:]), sealed)


def secure_client(socket: Socket, keys: Keys | None) -> None:
    if keys:
        socket.curve_serverkey = zmq.curve_public(keys.server)
        socket.curve_publickey = zmq.curve_public(keys.client)
        socket.curve_secretkey = keys.client


def secure_server(socket: Socket, keys: Keys) -> Reader:
    """Without the allow-list, any client that knew the server's public key would get in."""
    allowed = z85.decode(zmq.curve_public(keys.client))
    authenticator = open_socket(zmq.REP)
    authenticator.bind(ZAP_ADDRESS)

    def answer(request: list[zmq.Frame]) -> None:
        version, request_id, *_, mechanism, key = (frame.bytes for frame in request)
        status = b"200" if (mechanism, key) == (b"CURVE", allowed) else b"400"
        authenticator.send_multipart([version, request_id, status, b"", b"", b""])

    socket.zap_domain = b"safelaunch"
    socket.curve_secretkey = keys.server
    socket.curve_server = True
    return Reader(authenticator, answer)

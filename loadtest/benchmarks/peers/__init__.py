"""The servers that Bucketwheel is measured against, each in its library's usual style.

Each module is a program: `python -m MODULE PORT HANDLER [KEY_AND_CERTIFICATE.pem]`. It listens
on loopback and answers each connection's lines in order. All get Bucketwheel's backlog,
its thread limit where they have a pool, and TCP_NODELAY, so that no default decides a result.
"""

import ssl
import sys

from bucketwheel.loadtest.benchmarks.handlers import HANDLERS, Handler

HOST = "127.0.0.1"
BACKLOG = 4096
THREADS = 64


def chosen_port() -> int:
    return int(sys.argv[1])


def chosen_handler() -> Handler:
    return HANDLERS[sys.argv[2]]


def chosen_pem() -> str | None:
    return sys.argv[3] if len(sys.argv) > 3 else None


def tls_context() -> ssl.SSLContext | None:
    if not (pem := chosen_pem()):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    context.num_tickets = 0  # Bucketwheel sends none, and making them would slow a handshake.
    return context

"""Pickled messages over a socket, each after its length."""

import pickle
import socket
import struct
from collections import deque
from typing import Any

_LENGTH = struct.Struct("<Q")
# Below the size at which an allocation becomes a system call.
_CHUNK = 1 << 16


class Channel:
    """On a non-blocking socket no call waits, so a stuck worker cannot hold up its parent."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._outgoing: deque[memoryview] = deque()
        self._incoming = bytearray()

    def post(self, message: object) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outgoing.append(memoryview(_LENGTH.pack(len(body)) + body))

    def flush(self) -> bool:
        """Send what the socket takes. Return whether that was all."""
        while self._outgoing:
            try:
                sent = self.socket.send(self._outgoing[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except ConnectionError:  # Reading shows the same, after the last message.
                self._outgoing.clear()
                break
            if rest := self._outgoing.popleft()[sent:]:
                self._outgoing.appendleft(rest)
        return True

    def receive(self) -> list[Any]:
        """Read once, and return the messages that are complete. Raise EOFError at the end."""
        try:
            chunk = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not chunk:
            raise EOFError
        self._incoming += chunk
        messages = []
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_LENGTH.size : end]))
            del self._incoming[:end]
        return messages

"""A host that sends its syslog messages over RELP."""

import re

from bucketwheel.clients.protocols.device import Exchange, Report
from bucketwheel.clients.protocols.syslog import SyslogSender
from bucketwheel.fastcore import Framer, FramingError

HEAD = re.compile(rb"(\d{1,9} [a-z]{1,32}) (\d{1,9})(?=[ \n])")
LONGEST_HEAD = 53
LAST_TRANSACTION = 999_999_999
VERSION, COMMANDS = b"relp_version=0", b"commands=syslog"


class Responses(Framer):
    """Gives a frame without its length and its LF."""

    def split(self, data: bytearray, eof: bool) -> tuple[bytes | None, int]:
        if not (head := HEAD.match(data)):
            if len(data) > LONGEST_HEAD:
                raise FramingError("a RELP frame must start with a number, a command and a length")
            return None, 0
        size = int(head[2])
        end = head.end() + (1 + size if size else 0)
        if len(data) <= end:
            return None, 0
        if data[end] != ord("\n"):
            raise FramingError("a RELP frame must end with LF")
        return head[1] + data[head.end() : end], end + 1


class Relp(SyslogSender):
    framing = Responses()
    has_udp = False
    is_answered = True
    pipelines = True
    _transaction = 1

    def login(self) -> Exchange:
        offers = b"\n".join([VERSION, b"relp_software=simulator", COMMANDS])
        return Exchange(b"1 open %d %b\n" % (len(offers), offers), b"1 rsp 200 OK")

    def accept_login(self, reply: bytes) -> bool:
        self._transaction = 1
        status, *offers = reply.split(b"\n")
        return status == self.login().reply and {VERSION, COMMANDS} <= set(offers)

    def report(self) -> Report:
        entry, message = self.next_message()
        number = self._transaction = self._transaction % LAST_TRANSACTION + 1
        request = b"%d syslog %d %b\n" % (number, len(message), message)
        return Report([Exchange(request, b"%d rsp 200 OK" % number)], [entry])

    def is_command(self, frame: bytes) -> bool:
        return frame == b"0 serverclose"

"""An analyser that sends HL7 v2 results (ORU^R01) over MLLP, in original mode."""

import re
from functools import cached_property

from bucketwheel.clients.protocols.device import Exchange, Report, SimulatedDevice
from bucketwheel.clients.protocols.specimens import analyse
from bucketwheel.fastcore import Framer, FramingError

START, END = b"\x0b", b"\x1c\r"
# It captures the receiver (MSH-5 and 6), then the code and the control id.
ACKNOWLEDGEMENT = re.compile(
    rb"\x0bMSH\|\^~\\&(?:\|[^|]*){2}\|([^|]*\|[^|]*)(?:\|[^|]*){2}\|ACK[|^][^\r]*"
    rb"\rMSA(\|\w+\|[^|\r]*)"
)
MARKS = str.maketrans("|^~\\&", "-----")


class Acknowledgements(Framer):
    """Gives `receiver|its facility|code|control id`, or the whole of a block that is no ACK."""

    def split(self, data: bytearray, eof: bool) -> tuple[bytes | bytearray | None, int]:
        if not data.startswith(START):
            raise FramingError("an MLLP block must start with 0B")
        if (end := data.find(END)) < 0:
            return None, 0
        found = ACKNOWLEDGEMENT.match(data, 0, end)
        return found[1] + found[2] if found else data[1:end], end + len(END)


class Hl7(SimulatedDevice):
    framing = Acknowledgements()

    @cached_property
    def id(self) -> str:
        return f"{self.prefix.translate(MARKS)}-{self.number}"

    def report(self) -> Report:
        control_id = self.next_serial(10**9)
        specimen = analyse(control_id, self.random)
        when, sender = f"{specimen.utc:%Y%m%d%H%M%S}+0000", f"{self.id}|LAB"
        segments = [
            rf"MSH|^~\&|{sender}|LIS|LAB|{when}||ORU^R01|{control_id}|P|2.5.1||||||UNICODE UTF-8",
            f"PID|1||{specimen.patient}",
            f"OBR|1||{specimen.id}|CHEM^Chemistry|||{when}",
        ]
        segments += (
            f"OBX|{index}|NM|{each.test}||{each.value}|{each.unit}|{each.range}|{each.flag}|||F"
            for index, each in enumerate(specimen.measurements, 1)
        )
        block = START + "".join(f"{segment}\r" for segment in segments).encode() + END
        return Report([Exchange(block, f"{sender}|AA|{control_id}".encode())], [specimen])

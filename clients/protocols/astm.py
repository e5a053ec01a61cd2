"""An analyser that sends ASTM E1394 results: a frame for each record, or one for them all."""

from bucketwheel.clients.protocols.device import Exchange, Report, SimulatedDevice
from bucketwheel.clients.protocols.specimens import analyse
from bucketwheel.fastcore import FixedSize

STX, ETX, EOT, ENQ, ACK = b"\x02", b"\x03", b"\x04", b"\x05", b"\x06"


class Astm(SimulatedDevice):
    framing = FixedSize(1)
    is_named_by_address = True

    def report(self) -> Report:
        specimen = analyse(self.next_serial(10**9), self.random)
        when = f"{specimen.utc:%Y%m%d%H%M%S}"
        records = [
            rf"H|\^&|||analyser-{self.number}|||||||P|1|{when}",
            f"P|1|{specimen.patient}",
            f"O|1|{specimen.id}||^^^CHEM|R",
            *(
                f"R|{index}|^^^{test}|{value}|{unit}|{limits}|{flag}||F||||{when}"
                for index, (test, value, unit, limits, flag) in enumerate(specimen.measurements, 1)
            ),
            "L|1|N",
        ]
        texts = [f"{record}\r".encode() for record in records]
        if self.number % 3:
            texts = [b"".join(texts)]
        frames = [Exchange(_frame(index, text), ACK) for index, text in enumerate(texts, 1)]
        return Report([Exchange(ENQ, ACK), *frames, Exchange(EOT)], [specimen])


def _frame(index: int, text: bytes) -> bytes:
    summed = b"%d%b%b" % (index % 8, text, ETX)
    return b"%b%b%02X\r\n" % (STX, summed, sum(summed) % 256)

"""The app that the model check loads: each line names the seconds to sleep before its OK."""

import time

from bucketwheel.server import App, Device

app = App()


@app.message
def sleep(device: Device, frame: bytes) -> bytes:
    time.sleep(float(frame))
    return b"OK"

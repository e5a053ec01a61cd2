"""Load for the collector: each user is a device that sends about one reading a second.

locust -f loadtest/locustfile.py --host tcp://127.0.0.1:7450 --web-host 127.0.0.1
"""

import random

from locust import task

from bucketwheel.loadtest.users import DeviceUser


class Thermometer(DeviceUser):
    host = "tcp://127.0.0.1:7450"

    def wait_time(self) -> float:
        return random.expovariate(1.0)

    @task
    def report(self) -> None:
        self.request(b"temperature=%.1f" % random.gauss(20, 3), name="reading", expect=b"OK")

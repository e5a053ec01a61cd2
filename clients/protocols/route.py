"""A vehicle that drives about a city: it speeds up, turns, stops, and now and then parks."""

import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random

# Latitude, longitude and altitude. There is one in each hemisphere, and London is in two.
CITIES = (
    (51.50, -0.05, 25),  # London
    (41.85, -87.95, 200),  # Chicago
    (-34.70, -58.55, 20),  # Buenos Aires
    (-1.29, 36.82, 1700),  # Nairobi
    (28.61, 77.21, 215),  # Delhi
    (-33.85, 150.95, 40),  # Sydney
)
CITY_DEGREES = 0.12  # Further than this from the centre, it turns back.
METRES_IN_A_DEGREE = 111_195
CRUISING_SPEEDS = (0, 30, 30, 50, 50, 50, 70, 90)  # km/h
ACCELERATION = 7  # km/h in a second.
STRETCH_SECONDS = 40  # The mean time between two turns.
LONGEST_STEP_SECONDS = 120  # So that a long silence does not carry it out of the city.
KM_IN_A_NAUTICAL_MILE = 1.852


@dataclass(frozen=True, slots=True)
class Fix:
    """In the units of a stored reading."""

    time: int
    latitude: float
    longitude: float
    speed: int
    course: int
    altitude: int
    satellites: int
    ignition: bool
    odometer: int
    supply: float
    battery: float

    @property
    def utc(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)

    @property
    def knots(self) -> float:
        return self.speed / KM_IN_A_NAUTICAL_MILE


class Route:
    def __init__(self, city: int, random: Random) -> None:
        self._random = random
        *self._centre, self._altitude = CITIES[city % len(CITIES)]
        self._latitude, self._longitude = (
            each + random.uniform(-CITY_DEGREES, CITY_DEGREES) / 2 for each in self._centre
        )
        self._course = random.randrange(360)
        self._speed = self._wanted_speed = random.choice(CRUISING_SPEEDS)
        self._odometer = random.uniform(1e6, 2e8)
        self._time: int | None = None

    def next_fix(self) -> Fix:
        """Where it is now. Fixes are at least a second apart, even if that is in the future."""
        now = int(time.time())
        last = now - 1 if self._time is None else self._time
        self._time = max(now, last + 1)
        self._drive(min(self._time - last, LONGEST_STEP_SECONDS))
        is_running = bool(self._speed or self._wanted_speed)
        return Fix(
            time=self._time,
            latitude=self._latitude,
            longitude=self._longitude,
            speed=self._speed,
            course=self._course,
            altitude=round(self._altitude + 10 * math.sin(200 * self._latitude)),
            satellites=self._random.randint(6, 14),
            ignition=is_running,
            odometer=round(self._odometer),
            supply=round((14.1 if is_running else 12.5) + self._random.uniform(-0.1, 0.1), 2),
            battery=round(self._random.uniform(4.0, 4.1), 2),
        )

    def _drive(self, seconds: int) -> None:
        if self._random.expovariate(1 / STRETCH_SECONDS) < seconds:
            self._turn()
        most = ACCELERATION * seconds
        self._speed += max(-most, min(self._wanted_speed - self._speed, most))
        metres = self._speed / 3.6 * seconds
        degrees, course = metres / METRES_IN_A_DEGREE, math.radians(self._course)
        self._latitude += degrees * math.cos(course)
        self._longitude += degrees * math.sin(course) / math.cos(math.radians(self._latitude))
        self._odometer += metres

    def _turn(self) -> None:
        self._wanted_speed = self._random.choice(CRUISING_SPEEDS)
        north, east = self._centre[0] - self._latitude, self._centre[1] - self._longitude
        if math.hypot(north, east) > CITY_DEGREES:
            self._course = round(math.degrees(math.atan2(east, north))) % 360
        else:
            self._course = (self._course + self._random.randint(-90, 90)) % 360

"""Make a tracker's report into a Reading. It runs for every position, and does no I/O."""

from libc.math cimport fabs

from bucketwheel import server

cdef object Reading = server.Reading


cpdef object position(object device, object payload, object protocol, object time, double latitude,
                      double longitude, bint has_fix, dict data):
    """Of the kind alarm if `data` has one. Without a fix, the coordinates go into `data` only."""
    kind = "alarm" if "alarm" in data else "position"
    if has_fix and fabs(latitude) <= 90 and fabs(longitude) <= 180 and (latitude or longitude):
        return Reading(device, payload, protocol, kind, time, latitude, longitude, data)
    data["latitude"], data["longitude"] = latitude, longitude
    return Reading(device, payload, protocol, kind, time, None, None, data)

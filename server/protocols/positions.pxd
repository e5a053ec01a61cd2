cpdef object position(object device, object payload, object protocol, object time, double latitude,
                      double longitude, bint has_fix, dict data)

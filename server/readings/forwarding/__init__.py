"""--forward: send each stored reading on to other systems, from a position that is kept on disk.

    readings.db -> cursor.py -> sinks/batch_writer.py -> a target (to_*.py)
                       |
                   forward.db (positions.py) <- bucketwheel forward

Devices are acknowledged by readings.db alone, so nothing here can make one wait.
"""

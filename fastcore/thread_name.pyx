"""Name the calling thread for `top -H`, `ps -L` and debuggers. Python does so only from 3.14."""

cdef extern from "native.h" nogil:
    void bw_name_thread(const char* name)


def name_thread(const char* name):
    """Linux keeps the first 15 bytes. Threads that this one starts inherit the name."""
    bw_name_thread(name)

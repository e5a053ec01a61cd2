"""Let a forked child be stopped by its parent, and not by a signal for the parent's whole group.

A terminal and systemd signal every process of a server, which then needs its process pools for the
drain. But a pool also ends its own processes with SIGTERM. Only the sender tells the two apart, and
Python's signal handlers are not told the sender.
"""

from posix.signal cimport SA_RESTART, SA_SIGINFO, kill, sigaction, sigaction_t, siginfo_t
from posix.types cimport pid_t
from posix.unistd cimport getpid, getppid

from libc.signal cimport SIG_DFL, signal
from libc.string cimport memset

cdef pid_t parent


cdef void on_signal(int number, siginfo_t* info, void* context) noexcept nogil:
    if info.si_pid == parent or info.si_pid == getpid() or getppid() != parent:
        signal(number, SIG_DFL)
        kill(getpid(), number)


def obey_only_parent(int number, pid_t parent_id):
    """The signal ends this process if it or its parent sent it, or if the parent has gone.

    A later signal.signal() or exec undoes this.
    """
    global parent
    cdef sigaction_t action
    parent = parent_id
    memset(&action, 0, sizeof(action))
    action.sa_sigaction = on_signal
    action.sa_flags = SA_SIGINFO | SA_RESTART
    sigaction(number, &action, NULL)

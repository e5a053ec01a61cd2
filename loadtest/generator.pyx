"""The load generator's loop: many loopback connections on one thread, without the GIL.

`bucketwheel.loadtest.load` is its interface. Only TLS and a framer written in Python take the GIL.
A device that fails is counted once and stays closed, so a dead server cannot make the loop spin.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport errno
from libc.math cimport log
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, strerror, strlen
from posix.unistd cimport close

from bucketwheel.fastcore.buffer cimport Buffer, buffer_append, buffer_clear, buffer_consume
from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, CLEAN_END, FRAME, MORE_MAY_COME, NEED_MORE, NOISE, Cursor, Cut, Ending, NativeFramer,
    Outcome, for_one_stream
)
from bucketwheel.fastcore.native cimport MILLISECOND, NEVER, SECOND, deadline_after, now
from bucketwheel.fastcore.poller cimport (
    MAX_EVENTS, READABLE, WRITABLE, Event, Poller, Watch, poller_close, poller_open, poller_set,
    poller_wait
)
from bucketwheel.fastcore.sockets cimport recv, send, would_block
from bucketwheel.loadtest.latencies cimport Latencies, percentile, record

from bucketwheel.clients.errors import quote


cdef extern from "dialling.h" nogil:
    int dial "bw_dial" (int port, uint32_t source)
    int dial_error "bw_dial_error" (int fd)
    int wait_exactly "bw_wait_exactly" (Poller*, Event* events, int64_t nanoseconds)
    void timer_slack "bw_timer_slack" (long nanoseconds)

cdef enum:
    READ_SIZE = 65536
    JOINING_AT_ONCE = 64  # Fewer than any usual backlog, whose overflow costs a second.
    SLICE_MS = 50  # How soon Ctrl-C is noticed.

cdef enum State:
    CLOSED
    CONNECTING
    AWAITING_GREETING
    LOGGING_IN
    READY

cdef enum Fault:
    CONNECT
    LOGIN
    WRONG
    SURPLUS
    LOST
    UNANSWERED

FAULT_NAMES = ("connect", "login", "wrong", "surplus", "lost", "unanswered")


cdef struct Text:
    const char* data
    Py_ssize_t size

cdef struct Line:
    Text wire
    Text reply  # With NULL data, anything that does not start with ERR.

cdef struct Request:
    int64_t due
    Line* line


cdef class Script:
    """What a device sends, in a circle: pairs of bytes for the wire and the reply or None."""

    cdef list pairs  # Owns the bytes that lines point into.
    cdef Buffer lines
    cdef Py_ssize_t length

    def __init__(self, pairs):
        cdef Line line
        cdef bytes wire, reply
        self.pairs = list(pairs)
        self.length = len(self.pairs)
        for wire, reply in self.pairs:
            line.wire = Text(wire, len(wire))
            line.reply = Text(NULL, 0) if reply is None else Text(reply, len(reply))
            buffer_append(&self.lines, <char*>&line, sizeof(Line))

    def __dealloc__(self):
        buffer_clear(&self.lines)


cdef class Device:
    cdef Script script
    cdef Script login  # Of one line, or None.
    cdef NativeFramer framer
    cdef object tls_client
    cdef Cursor cursor
    cdef Watch watch
    cdef int fd
    cdef uint32_t source  # The address that it connects from. With 0, the system chooses.
    cdef State state
    cdef Buffer input, output
    cdef Buffer requests  # Of Request, oldest first.
    cdef int64_t dialled_at, asked, replies

    def __init__(self, Script script not None, Script login, uint32_t source=0):
        self.script = script
        self.login = login
        self.source = source
        self.watch.owner = <void*>self


cdef class Generator:
    """Call join, start, run, measure, run, finish and close, in that order, from one thread."""

    cdef list devices
    cdef Buffer pointers  # To the devices, for use without the GIL.
    cdef object opening_framing, reply_framing, new_tls_client
    cdef bint greeting, login_reply, reconnect, tls
    cdef int port, depth
    cdef double mean_gap  # Between arrivals, in nanoseconds. 0 in a closed loop.
    cdef uint64_t random_state

    cdef Poller poller
    cdef bint is_open, asking, counting, timing
    cdef Py_ssize_t size, dialled, joining
    cdef int64_t next_arrival, in_flight, clock
    cdef Latencies latencies
    cdef int64_t[6] faults
    cdef bint has_fault
    cdef readonly str first_error
    cdef char[READ_SIZE] chunk

    def __init__(self, int port, devices, *, opening_framing, reply_framing, bint greeting,
                 bint login_reply, int depth, rate, bint reconnect, new_tls_client, seed):
        cdef void* pointer
        self.devices = list(devices)
        self.size = len(self.devices)
        for device in self.devices:
            pointer = <void*><Device?>device
            buffer_append(&self.pointers, <char*>&pointer, sizeof(pointer))
        self.port = port
        self.opening_framing = opening_framing
        self.reply_framing = reply_framing
        self.greeting = greeting
        self.login_reply = login_reply
        self.depth = 1 if reconnect else 0 if rate else depth
        self.mean_gap = SECOND / <double>rate if rate else 0
        self.next_arrival = NEVER
        self.reconnect = reconnect
        self.new_tls_client = new_tls_client
        self.tls = new_tls_client is not None
        self.random_state = seed
        self.is_open = poller_open(&self.poller)
        if not self.is_open:
            raise OSError(errno, strerror(errno).decode())

    def __dealloc__(self):
        buffer_clear(&self.pointers)

    def join(self, timeout):
        """Connect and log in every device. Give up once none has got in for `timeout` seconds."""
        cdef Device device
        cdef Py_ssize_t settled = -1
        cdef int64_t deadline = 0
        while not self.reconnect and (self.joining or self.dialled < self.size):
            if settled != self.dialled - self.joining:
                settled, deadline = self.dialled - self.joining, deadline_after(timeout)
            elif now() > deadline:
                break
            while self.joining < JOINING_AT_ONCE and self.dialled < self.size:
                self.dialled += 1
                self.connect(self.devices[self.dialled - 1])
            if self.joining:
                with nogil:
                    self.step(now() + SLICE_MS * MILLISECOND)
            PyErr_CheckSignals()
        for device in self.devices:
            if device.state == CONNECTING:
                self.fail(device, CONNECT, "no connection in time")
            elif device.state == AWAITING_GREETING:
                self.fail(device, LOGIN, "no greeting in time")
            elif device.state == LOGGING_IN:
                self.fail(device, LOGIN, "no reply to the login in time")
        if not self.reconnect:
            self.faults[<int>CONNECT] += self.size - self.dialled

    def start(self):
        cdef Device device
        self.asking = True
        if self.mean_gap:
            timer_slack(1)
            self.next_arrival = now() + self.gap()
        for device in self.devices:
            if self.reconnect:
                self.connect(device)
            elif device.state == READY:
                self.clock = now()
                self.fill(device)
                self.flush(device)

    def measure(self):
        self.counting = self.timing = True

    def run(self, seconds):
        """Return early only if no reply is awaited and none will be."""
        cdef int64_t until, deadline = deadline_after(seconds)
        while now() < deadline and self.has_work():
            until = min(deadline, now() + SLICE_MS * MILLISECOND)
            with nogil:
                while now() < until and self.has_work():
                    self.step(until)
            PyErr_CheckSignals()

    def finish(self, timeout):
        """Await the last replies. They add to the latencies, since they may be the slowest."""
        cdef Device device
        cdef Request request
        self.asking = self.counting = False
        self.next_arrival = NEVER
        self.run(timeout)
        for device in self.devices:
            if device.state != CLOSED and device.state != READY:
                self.fail(device, CONNECT, "no connection in time")
            while device.requests.size:
                request = self.take_request(device)
                record(&self.latencies, now() - request.due)
                self.count(UNANSWERED, "no reply to", request.line.wire)

    def close(self):
        if self.is_open:
            self.is_open = False
            for device in self.devices:
                self.hang_up(device)
            poller_close(&self.poller)
            timer_slack(0)

    def replies_by_device(self):
        return tuple([(<Device>device).replies for device in self.devices])

    def errors(self):
        return {name: count for name, count in zip(FAULT_NAMES, self.faults) if count}

    def latency(self, shares):
        """The mean and then each percentile, in seconds, or None if nothing was timed."""
        if not self.latencies.count:
            return None
        found = [percentile(&self.latencies, share) / SECOND for share in shares]
        return [self.latencies.total / self.latencies.count / SECOND, *found]

    cdef bint has_work(self) noexcept nogil:
        return self.in_flight or self.joining or self.next_arrival != NEVER

    cdef void step(self, int64_t until) noexcept nogil:
        cdef Event[MAX_EVENTS] events
        cdef int index, count
        if self.next_arrival == NEVER:
            count = poller_wait(&self.poller, events, max(until - now(), 0) // MILLISECOND + 1)
        else:
            count = wait_exactly(&self.poller, events, min(until, self.next_arrival) - now())
        for index in range(count):
            self.serve(<Device>events[index].owner, events[index].ready)
        # Bounded, so that replies are still read at a rate that this thread cannot reach.
        for _ in range(MAX_EVENTS):
            if self.next_arrival > now():
                break
            self.arrive(<Device>(<void**>self.pointers.data)[<Py_ssize_t>(self.draw() * self.size)])
            self.next_arrival += self.gap()

    cdef void arrive(self, Device device) noexcept nogil:
        if device.state == READY:
            self.ask(device, self.next_arrival)
            self.flush(device)

    cdef double draw(self) noexcept nogil:
        """Uniform in [0, 1): the top bits of Knuth's 64-bit linear congruential generator."""
        self.random_state = self.random_state * 6364136223846793005ULL + 1442695040888963407ULL
        return (self.random_state >> 11) / 9007199254740992.0

    cdef int64_t gap(self) noexcept nogil:
        return <int64_t>min(-log(1 - self.draw()) * self.mean_gap, 1e18)

    cdef void connect(self, Device device) noexcept nogil:
        device.dialled_at = now()
        device.fd = dial(self.port, device.source)
        if device.fd < 0:
            self.fail(device, CONNECT, strerror(errno))
            return
        device.state = CONNECTING
        self.joining += 1
        self.watch(device, WRITABLE)

    cdef void serve(self, Device device, int ready) noexcept nogil:
        cdef int error
        if device.state == CONNECTING:
            error = dial_error(device.fd)
            if error:
                self.fail(device, CONNECT, strerror(error))
            else:
                self.begin(device)
        elif device.state != CLOSED and ready & READABLE:
            self.read(device)
        if device.state > CONNECTING:
            self.flush(device)

    cdef void begin(self, Device device) noexcept nogil:
        device.cursor = Cursor(0, False, 0)
        with gil:
            device.framer = for_one_stream(self.opening_framing)
            device.tls_client = self.new_tls_client() if self.tls else None
        if self.greeting:
            device.state = AWAITING_GREETING
        else:
            self.log_in(device)

    cdef void log_in(self, Device device) noexcept nogil:
        if device.login is not None:
            self.write(device, (<Line*>device.login.lines.data).wire)
        if device.login is not None and self.login_reply:
            device.state = LOGGING_IN
        else:
            self.admit(device)

    cdef void admit(self, Device device) noexcept nogil:
        if self.opening_framing is not self.reply_framing:
            device.cursor.scanned = device.cursor.mode = 0
            with gil:
                device.framer = for_one_stream(self.reply_framing)
        device.state = READY
        self.joining -= 1
        if self.reconnect:
            self.ask(device, device.dialled_at)

    cdef void fill(self, Device device) noexcept nogil:
        while self.asking and device.requests.size < self.depth * <Py_ssize_t>sizeof(Request):
            self.ask(device, self.clock)

    cdef void ask(self, Device device, int64_t due) noexcept nogil:
        cdef Line* line = <Line*>device.script.lines.data + device.asked % device.script.length
        cdef Request request = Request(due, line)
        buffer_append(&device.requests, <char*>&request, sizeof(Request))
        device.asked += 1
        self.in_flight += 1
        self.write(device, line.wire)

    cdef Request take_request(self, Device device) noexcept nogil:
        cdef Request request
        memcpy(&request, device.requests.data, sizeof(Request))
        buffer_consume(&device.requests, sizeof(Request))
        self.in_flight -= 1
        return request

    cdef void write(self, Device device, Text text) noexcept nogil:
        if self.tls:
            with gil:
                device.tls_client.write(text.data[:text.size])
        else:
            buffer_append(&device.output, text.data, text.size)

    cdef void flush(self, Device device) noexcept nogil:
        cdef Py_ssize_t sent
        if self.tls:
            with gil:
                records = device.tls_client.outgoing()
                buffer_append(&device.output, records, len(records))
        if device.output.size:
            sent = send(device.fd, device.output.data, device.output.size)
            if sent >= 0:
                buffer_consume(&device.output, sent)
            elif not would_block():
                self.fail(device, LOST, strerror(errno))
                return
        self.watch(device, READABLE | (WRITABLE if device.output.size else 0))

    cdef void read(self, Device device) noexcept nogil:
        cdef Py_ssize_t size = recv(device.fd, self.chunk, READ_SIZE, 0)
        self.clock = now()
        if size < 0:
            if not would_block():
                self.fail(device, LOST, strerror(errno))
            return
        if self.tls:
            with gil:
                try:
                    plain = device.tls_client.feed(self.chunk[:size])
                except OSError as error:
                    reason = str(error).encode()
                    self.fail(device, CONNECT, reason)
                    return
                buffer_append(&device.input, plain, len(plain))
        else:
            buffer_append(&device.input, self.chunk, size)
        self.cut_replies(device, MORE_MAY_COME if size else CLEAN_END)
        if device.state <= CONNECTING:
            return
        if self.reconnect and device.state == READY and not device.requests.size:
            self.hang_up(device)
            if self.asking:
                self.connect(device)
        elif not size:
            self.fail(device, LOST if device.state == READY else LOGIN,
                      "the server closed the connection")
        elif device.state == READY:
            self.fill(device)

    cdef void cut_replies(self, Device device, Ending ending) noexcept nogil:
        cdef Cut cut
        cdef Outcome outcome
        while device.input.size:
            outcome = device.framer.cut(&device.cursor, device.input.data, device.input.size,
                                        ending, &cut)
            if outcome == NEED_MORE:
                return
            if outcome == BROKEN or outcome == NOISE:
                self.count(WRONG, "the reply makes no frame:",
                           Text(device.input.data, device.input.size))
                self.hang_up(device)
            elif outcome == FRAME:
                self.hear(device, Text(cut.frame, cut.size))
            if device.state == CLOSED:
                return
            buffer_consume(&device.input, cut.used)

    cdef void hear(self, Device device, Text reply) noexcept nogil:
        cdef Request request
        if device.state == AWAITING_GREETING:
            self.log_in(device)
        elif device.state == LOGGING_IN:
            if matches(reply, (<Line*>device.login.lines.data).reply):
                self.admit(device)
            else:
                self.count(LOGIN, "the login was answered with", reply)
                self.hang_up(device)
        elif not device.requests.size:
            self.count(SURPLUS, "nothing had asked for", reply)
        else:
            request = self.take_request(device)
            if self.timing:
                record(&self.latencies, max(self.clock - request.due, 0))
            if not matches(reply, request.line.reply):
                self.count(WRONG, "the server answered", reply)
            elif self.counting:
                device.replies += 1

    cdef void watch(self, Device device, int interest) noexcept nogil:
        if not poller_set(&self.poller, &device.watch, device.fd, interest):
            self.fail(device, CONNECT, strerror(errno))

    cdef void fail(self, Device device, Fault fault, const char* cause) noexcept nogil:
        self.count(fault, cause, Text(NULL, 0))
        self.hang_up(device)

    cdef void count(self, Fault fault, const char* cause, Text evidence) noexcept nogil:
        self.faults[<int>fault] += 1
        if not self.has_fault:
            self.has_fault = True
            with gil:
                self.first_error = cause[:strlen(cause)].decode(errors="replace")
                if evidence.data != NULL:
                    self.first_error += f" {quote(evidence.data[:evidence.size])}"

    cdef void hang_up(self, Device device) noexcept nogil:
        if device.state == CLOSED:
            return
        if device.state != READY:
            self.joining -= 1
        device.state = CLOSED
        poller_set(&self.poller, &device.watch, device.fd, 0)
        close(device.fd)
        self.in_flight -= device.requests.size // sizeof(Request)
        buffer_clear(&device.requests)
        buffer_clear(&device.input)
        buffer_clear(&device.output)


cdef inline bint matches(Text reply, Text expected) noexcept nogil:
    if expected.data == NULL:
        return reply.size < 3 or memcmp(reply.data, b"ERR", 3) != 0
    return reply.size == expected.size and memcmp(reply.data, expected.data, reply.size) == 0

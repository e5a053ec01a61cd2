# A queue of bytes: append at the back and consume from the front, in amortised linear time.
# All zeroes is an empty buffer, and an empty buffer holds no memory.

from libc.stdlib cimport abort, free, malloc, realloc
from libc.stdio cimport fputs, stderr
from libc.string cimport memcpy, memmove


cdef struct Buffer:
    char* memory
    char* data  # The first byte not yet consumed.
    Py_ssize_t size
    Py_ssize_t capacity


cdef inline void* allocate(size_t size) noexcept nogil:
    return checked(malloc(size))


cdef inline void* checked(void* memory) noexcept nogil:
    if memory == NULL:
        # Going on without these bytes would lose frames silently. A crash acknowledges nothing.
        fputs("bucketwheel: out of memory\n", stderr)
        abort()
    return memory


cdef inline char* buffer_extend(Buffer* buffer, Py_ssize_t size) noexcept nogil:
    """Add size bytes, for the caller to fill."""
    if (buffer.data - buffer.memory) + buffer.size + size > buffer.capacity:
        buffer.capacity = max(2 * buffer.size + size, 512)
        if buffer.data != buffer.memory:
            memmove(buffer.memory, buffer.data, buffer.size)
        # A large block grows by remapping its pages, with no copy.
        buffer.memory = buffer.data = <char*>checked(realloc(buffer.memory, buffer.capacity))
    buffer.size += size
    return buffer.data + buffer.size - size


cdef inline void buffer_append(Buffer* buffer, const char* data, Py_ssize_t size) noexcept nogil:
    if size:
        memcpy(buffer_extend(buffer, size), data, size)


cdef inline void buffer_clear(Buffer* buffer) noexcept nogil:
    free(buffer.memory)
    buffer.memory = buffer.data = NULL
    buffer.size = buffer.capacity = 0


cdef inline void buffer_consume(Buffer* buffer, Py_ssize_t size) noexcept nogil:
    cdef Buffer rest = Buffer(NULL, NULL, 0, 0)
    buffer.data += size
    buffer.size -= size
    if buffer.size == 0:
        buffer_clear(buffer)
    elif buffer.capacity > 4096 and buffer.size < buffer.capacity // 8:
        # Limits count bytes, so a few left over must not pin a large block.
        buffer_append(&rest, buffer.data, buffer.size)
        free(buffer.memory)
        buffer[0] = rest

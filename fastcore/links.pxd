# A circular list whose links live inside its members, so that joining one cannot fail and needs
# no GIL. A list borrows its members, and its owner supplies the lock.

cdef struct Link:
    Link* previous
    Link* next
    void* member


cdef inline void link_init(Link* link, void* member) noexcept nogil:
    """Make an empty list (member is NULL), or a link that is in none."""
    link.previous = link.next = link
    link.member = member


cdef inline bint is_linked(Link* link) noexcept nogil:
    """Whether a list has members, or a link is in a list."""
    return link.next != link


cdef inline void link_last(Link* head, Link* link) noexcept nogil:
    link.previous = head.previous
    link.next = head
    head.previous.next = link
    head.previous = link


cdef inline void link_remove(Link* link) noexcept nogil:
    """Harmless for a link that is in no list."""
    link.previous.next = link.next
    link.next.previous = link.previous
    link.previous = link.next = link


cdef inline void link_extend(Link* head, Link* source) noexcept nogil:
    """Move all the members of `source` to the end of `head`."""
    if is_linked(source):
        source.next.previous, head.previous.next = head.previous, source.next
        source.previous.next, head.previous = head, source.previous
        source.previous = source.next = source


cdef inline void* pop_first(Link* head) noexcept nogil:
    """Remove and return the first member, or NULL."""
    cdef Link* link = head.next
    link_remove(link)
    return link.member

# cython: boundscheck=False, wraparound=False
"""A binary heap whose items can be moved and removed. One thread at a time may use it."""

cimport cython
from libc.math cimport NAN, isnan


@cython.final
cdef class HeapNode:
    pass


@cython.final
cdef class Ranking:
    """Lowest rank first, and equals in the order they were put. O(log n) a call."""

    def __cinit__(self):
        self.heap = []
        self.nodes = {}

    def __len__(self):
        return len(self.heap)

    cpdef put(self, item, rank):
        """Add an item, or move it."""
        cdef HeapNode node = self.nodes.get(item)
        if node is None:
            node = self.nodes[item] = HeapNode.__new__(HeapNode)
            node.item, node.index = item, len(self.heap)
            self.heap.append(node)
        node.rank, node.number, node.ticket = rank, exact_number(rank), self.tickets
        self.tickets += 1
        self.settle(node, node.index)

    cpdef pop(self):
        if not self.heap:
            raise IndexError("the ranking is empty")
        item = (<HeapNode>self.heap[0]).item
        self.remove(item)
        return item

    cpdef remove(self, item):
        cdef HeapNode node = self.nodes.pop(item)
        cdef HeapNode last = self.heap.pop()
        if last is not node:
            self.settle(last, node.index)

    cdef int settle(self, HeapNode node, Py_ssize_t index) except -1:
        """Fill the gap at that index with the node, and move it up or down to where it belongs."""
        cdef list heap = self.heap
        cdef Py_ssize_t other, size = len(heap)
        # As in heapq, the gap first sinks to a leaf, at one comparison for each level.
        while 2 * index + 1 < size:
            other = 2 * index + 1
            if other + 1 < size and goes_before(<HeapNode>heap[other + 1], <HeapNode>heap[other]):
                other += 1
            move(heap, <HeapNode>heap[other], index)
            index = other
        while index and goes_before(node, <HeapNode>heap[(index - 1) // 2]):
            other = (index - 1) // 2
            move(heap, <HeapNode>heap[other], index)
            index = other
        move(heap, node, index)
        return 0


cdef inline int move(list heap, HeapNode node, Py_ssize_t index) except -1:
    heap[index], node.index = node, index
    return 0


cdef inline double exact_number(object rank) except? -1:
    if type(rank) is float or type(rank) is int and -2**53 <= rank <= 2**53:
        return rank
    return NAN


cdef inline bint goes_before(HeapNode one, HeapNode other) except -1:
    if isnan(one.number) or isnan(other.number):  # Such as a tuple.
        return one.ticket < other.ticket if one.rank == other.rank else one.rank < other.rank
    return one.ticket < other.ticket if one.number == other.number else one.number < other.number

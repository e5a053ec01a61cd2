cpdef tuple decoded(bytes raw, str charset)
cpdef object seconds(str text, zone)


cdef inline bint is_mark(char byte) noexcept:
    """ASCII's punctuation, from which a header chooses the marks that split its message."""
    return c"!" <= byte <= c"~" and not (c"0" <= byte <= c"9" or c"a" <= byte | 0x20 <= c"z")

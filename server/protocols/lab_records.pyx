"""Find the results among the segments of HL7 v2 and the records of ASTM E1394. No I/O.

Both are lines of fields, under marks that the header declares. The text is read once, and only the
fields that are kept become strings. It must hold no NUL.
"""

cimport cython

from bucketwheel.server.protocols.lab cimport seconds

cdef enum:
    LAST_FIELD = 14
    # Each result repeats its patient and specimen, so a longer id would make `data` quadratic.
    MAX_ID_CHARACTERS = 250
    MAX_GROWTH = 16  # Those repeats may add up to so many times the message's length.


cdef struct Span:
    Py_ssize_t start
    Py_ssize_t end


def add_hl7_results(dict data not None, str text not None, str marks not None, bint lf_ends, zone):
    """`marks` is MSH-1 and MSH-2. Segments end in CR or CRLF, and with lf_ends also in LF."""
    cdef Records records = Records(text, marks[0], marks[1], marks[2], marks[3], marks[4], lf_ends)
    cdef Span* field = records.fields
    cdef list results = []
    cdef dict result
    cdef str patient = "", specimen = ""
    observed = None
    while records.advance(0):
        if records.is_named("OBX"):
            if not records.has_room(patient, specimen):
                data["truncated"] = True
                continue
            result = new_result(patient, specimen)
            records.add(result, "test", records.component(field[3], 1))
            records.add(result, "name", records.component(field[3], 2))
            records.add(result, "value", field[5])
            records.add(result, "unit", records.component(field[6], 1))
            records.add(result, "range", field[7])
            records.add(result, "flag", field[8])
            records.add(result, "status", field[11])
            if (time := records.time(field[14], zone) or observed) is not None:
                result["time"] = time
            results.append(result)
        elif records.is_named("OBR"):
            specimen = records.id(field[3]) or records.id(field[2])
            observed = records.time(field[7], zone)
        elif records.is_named("PID"):
            patient, specimen, observed = records.id(field[3]) or records.id(field[2]), "", None
            if patient:
                data.setdefault("patient", patient)
    if results:
        data["results"] = results


def read_astm(str text not None, zone):
    """Of a message that starts with H and four marks: its kind, its time and its data."""
    cdef Records records = Records(text, text[1], text[3], text[2], text[4], 0, False)
    cdef Span* field = records.fields
    cdef list results = []
    cdef dict data = {}, result
    cdef str patient = "", specimen = "", kind = "message"
    cdef bint is_complete = False
    records.advance(1)
    records.add(data, "sender", field[5])
    sent = records.time(field[14], zone)
    while records.advance(1) and records.is_ended:  # A value may have been cut short otherwise.
        if records.is_named("R"):
            if not records.has_room(patient, specimen):
                data["truncated"] = True
                continue
            result = new_result(patient, specimen)
            add_astm_test(records, result, field[3])
            records.add(result, "value", field[4])
            records.add(result, "unit", field[5])
            records.add(result, "range", field[6])
            records.add(result, "flag", field[7])
            records.add(result, "status", field[9])
            if (time := records.time(field[13], zone)) is not None:
                result["time"] = time
            results.append(result)
        elif records.is_named("O"):
            specimen = records.id(field[3]) or records.short(field[4])
        elif records.is_named("P"):
            patient = records.id(field[3]) or records.id(field[4]) or records.id(field[5])
            specimen = ""
            if patient:
                data.setdefault("patient", patient)
        elif records.is_named("Q"):
            kind = "query"
        elif records.is_named("L"):
            is_complete = True
    if results:
        kind, data["results"] = "result", results
    if not is_complete:
        data["incomplete"] = True
    return kind, sent, data


cdef int add_astm_test(Records records, dict result, Span field) except -1:
    """The maker's code is component 4, and some makers put it further right, or add to it."""
    cdef Span code = records.trimmed(Span(records.component(field, 4).start, field.end))
    if code.start == code.end:
        return records.add(result, "test", records.trimmed(field))
    records.add(result, "test", code)
    return records.add(result, "name", records.component(field, 2))


cdef inline dict new_result(str patient, str specimen):
    cdef dict result = {}
    if patient:
        result["patient"] = patient
    if specimen:
        result["specimen"] = specimen
    return result


@cython.final
@cython.internal
@cython.boundscheck(False)
@cython.wraparound(False)
cdef class Records:
    """Steps through a message. `fields` are those of the present record, by their numbers."""

    cdef str text
    cdef Py_UCS4 field_mark, component_mark, repeat_mark, escape_mark, subcomponent_mark
    cdef bint lf_ends, is_ended, has_escape
    cdef Py_ssize_t position, repeated_characters
    cdef Span name
    cdef Span[LAST_FIELD + 1] fields

    def __cinit__(self, str text, Py_UCS4 field, Py_UCS4 component, Py_UCS4 repeat, Py_UCS4 escape,
                  Py_UCS4 subcomponent, bint lf_ends):
        self.text, self.lf_ends = text, lf_ends
        self.field_mark, self.component_mark, self.repeat_mark = field, component, repeat
        self.escape_mark, self.subcomponent_mark = escape, subcomponent

    cdef bint advance(self, int number_of_name) except -1:
        """Go to the next record, if there is one. HL7 counts its name as field 0, and ASTM as 1."""
        cdef str text = self.text
        cdef Py_ssize_t at = self.position, size = len(text), number = number_of_name
        cdef Py_UCS4 character
        while at < size and text[at] in "\r\n":
            at += 1
        if at == size:
            return False
        self.has_escape = False
        self.fields[number].start = at
        while at < size:
            character = text[at]
            if character == "\r" or character == "\n" and (self.lf_ends or at + 1 == size):
                break
            if character == self.field_mark and number <= LAST_FIELD:
                self.fields[number].end = at
                number += 1
                if number <= LAST_FIELD:
                    self.fields[number].start = at + 1
            self.has_escape |= character == self.escape_mark
            at += 1
        if number <= LAST_FIELD:
            self.fields[number].end = at
        for number in range(number + 1, LAST_FIELD + 1):
            self.fields[number] = Span(at, at)
        self.name, self.position, self.is_ended = self.fields[number_of_name], at, at < size
        return True

    cdef bint has_room(self, str patient, str specimen) except -1:
        """For one more result that repeats these ids."""
        self.repeated_characters += len(patient) + len(specimen)
        return self.repeated_characters <= MAX_GROWTH * len(self.text)

    cdef bint is_named(self, str name) except -1:
        """In either letter case."""
        cdef Py_ssize_t index
        if self.name.end - self.name.start != len(name):
            return False
        for index in range(len(name)):
            if <int>self.text[self.name.start + index] & ~0x20 != <int>name[index]:
                return False
        return True

    cdef Span component(self, Span field, int number) except *:
        """Of the field's first repeat, counting from 1."""
        cdef Py_ssize_t start = field.start, at = field.start
        while at < field.end and self.text[at] != self.repeat_mark:
            if self.text[at] == self.component_mark:
                if number == 1:
                    break
                number, start = number - 1, at + 1
            at += 1
        return Span(start, at) if number == 1 else Span(field.end, field.end)

    cdef Span trimmed(self, Span span) except *:
        """Without empty components at either end."""
        while span.start < span.end and self.text[span.start] == self.component_mark:
            span.start += 1
        while span.start < span.end and self.text[span.end - 1] == self.component_mark:
            span.end -= 1
        return span

    cdef int add(self, dict target, str key, Span span) except -1:
        """Unless it is empty."""
        if span.start < span.end:
            target[key] = self.unescaped(span)
        return 0

    cdef str id(self, Span field):
        return self.short(self.component(field, 1))

    cdef str short(self, Span span):
        return self.unescaped(Span(span.start, min(span.end, span.start + MAX_ID_CHARACTERS)))

    cdef object time(self, Span field, zone):
        cdef Span span = self.component(field, 1)
        return seconds(self.text[span.start:span.end], zone) if span.start < span.end else None

    cdef str unescaped(self, Span span):
        """With the escapes of marks and of line breaks undone. Other escapes stay as they are."""
        cdef str text = self.text[span.start:span.end]
        if not self.has_escape or self.escape_mark not in text:
            return text
        cdef str escape = self.escape_mark
        cdef dict meanings = {"F": self.field_mark, "S": self.component_mark, "E": escape,
                              "R": self.repeat_mark, ".br": "\n"}
        if self.subcomponent_mark:
            meanings["T"] = self.subcomponent_mark
        cdef list pieces = text.split(escape)
        cdef Py_ssize_t index, last = len(pieces) - 1
        for index in range(1, last, 2):
            pieces[index] = meanings.get(pieces[index]) or escape + pieces[index] + escape
        if last % 2:
            pieces[last] = escape + pieces[last]
        return "".join(pieces)

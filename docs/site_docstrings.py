"""A Griffe extension that prepares docstrings for the API reference.

A compiled module has its signatures in a stub and its docstrings in the binary. The reference is
built from the stubs, so this copies the docstrings across.
"""

import re

import griffe

# An angle bracket in prose, as in <PRI>, which Markdown would pass on as an HTML tag.
CODE_OR_BRACKET = re.compile(r"(^    .*|`.*?`)|<", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.is_module:
            obj.docstring = None  # It is for readers of the code. Each page has its own opening.
            return
        if obj.docstring is None and obj.filepath.suffix == ".pyi":
            obj.docstring = _compiled_docstring(obj)
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = CODE_OR_BRACKET.sub(lambda match: match[1] or "&lt;", text)


def _compiled_docstring(obj: griffe.Object) -> griffe.Docstring | None:
    # A plain attribute would give its type's docstring, and __init__ that of `object`.
    if obj.name.startswith("_") or (obj.is_attribute and "property" not in obj.labels):
        return None
    try:
        text = griffe.dynamic_import(obj.path).__doc__
    except ImportError:
        return None  # Declared only for type checkers.
    return griffe.Docstring(text, parent=obj) if text else None

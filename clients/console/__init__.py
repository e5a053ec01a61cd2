"""The web console: pages on NiceGUI that are only a client of the admin API.

Text from a device reaches a page in one way: through `printable`, and then as an element's text or
as a value in a table's row. It is never HTML, a key, a props string or part of a chart's options.
"""

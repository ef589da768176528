"""Read points, labels and weights from files and from in-memory objects.

`discovery` lists the files of an input, `registry` maps each file or object to its format, and `opening` turns it into
a `reader.Reader`. To add a format, declare a `file_format.FileFormat` in a new module and list it in `registry`.
"""

"""
Every use of another library's private names.

Each has a test in ``tests/compat`` that fails when the library changes. At run time, a name that has gone leads to the
plain, slower way.
"""

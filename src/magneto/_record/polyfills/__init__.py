"""Plain Python that is traced in place of C code that calls back into the program.

As ordinary frames, these can be interrupted by a graph break, or finished natively, anywhere.
"""

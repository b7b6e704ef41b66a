"""Worker processes, which must compute what a thread of the main program would.

`pool` starts them, `snapshot` copies the program's state, and `mirror` applies it in `main`.
Only `pool` is imported before one is needed, since the others need cloudpickle.
"""

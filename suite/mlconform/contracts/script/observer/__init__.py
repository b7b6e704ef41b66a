"""Watches a training script from inside each of its processes, and writes a trace.

It runs in the command's own Python, from 3.9 on, so it imports only torch and the standard library.
"""

"""Run the checks in another process, so that a hang or a crash is one result.

The supervisor lives in pytest's process and starts one runner at a time. The reaper outlives
both, just long enough to end whatever the runners started.
"""

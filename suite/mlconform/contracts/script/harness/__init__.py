"""Run a command under the observer, and read its traces."""

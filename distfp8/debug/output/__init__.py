"""The files that the debugger writes: statistics, messages and tensor dumps."""

"""The compiled step on a CPU: a recorded program, replayed as it is or as native code."""

"""Describing and profiling this machine. What needs CUDA runs only in a child process."""

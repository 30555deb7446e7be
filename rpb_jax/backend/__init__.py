"""Runs the core on real machines: devices, processes, and data that are fed in pieces."""

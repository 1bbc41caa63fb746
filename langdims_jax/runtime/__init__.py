"""Devices, batching, the decode loop and resumable outputs."""

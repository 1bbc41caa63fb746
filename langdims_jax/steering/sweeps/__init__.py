"""Runs a grid of cells into a folder, and summarises what a folder holds."""

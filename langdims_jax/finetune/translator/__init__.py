"""Translating with a model folder: what is read, which text is given, and a sheet of it."""

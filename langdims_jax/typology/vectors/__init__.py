"""Sentence vectors on disk: which sentences get them, and their files."""

"""Translations from a T5, greedy or with beams."""

"""Logged episodes from files: recordings, tables and Minari datasets."""

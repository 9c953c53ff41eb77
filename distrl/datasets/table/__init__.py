"""Tables of logged steps: CSV, JSON lines and Parquet."""

from distrl.datasets.table.reader import read_table

__all__ = ["read_table"]

"""Tables of logged steps: CSV, JSON lines and Parquet. Importing this imports pyarrow."""

from distrl.datasets.table.reader import read_table

__all__ = ["read_table"]

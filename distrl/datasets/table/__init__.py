"""Tables of logged steps: CSV, JSON lines and Parquet. `reader` shows the whole, and imports pyarrow."""

"""CSV files as people save them, in and out."""

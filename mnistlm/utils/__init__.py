"""General utilities: file input and output, CPU counts, formatting, diagnostics and progress."""

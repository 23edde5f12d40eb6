"""From the async level to PTX text, and the named pipelines."""

"""IR-to-IR rewrites and their analyses, grouped by the level that they work on."""

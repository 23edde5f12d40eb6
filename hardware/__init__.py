"""Facts with no IR in them: architectures, number formats and the layout algebra."""

"""The report in each bundle, and its short form for the terminal."""

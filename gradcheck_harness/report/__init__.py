"""Reports for the terminal and as CSV, Markdown, JUnit and HTML. This package imports no torch."""

"""Reports as CSV, Markdown, JUnit and HTML. This package imports no torch."""

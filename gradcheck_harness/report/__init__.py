"""Views of plain results: terminal, CSV, Markdown, JUnit and HTML. Imports no torch."""

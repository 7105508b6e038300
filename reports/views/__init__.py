"""Records as text, Markdown, JUnit XML and HTML, and the files that hold them."""

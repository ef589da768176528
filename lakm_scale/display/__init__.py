"""Progress displays, and summaries as text and HTML. rich and Jinja2 are imported on first use."""

"""Show a result: in a terminal, as JSON, as Markdown, as GitHub annotations or as a page. Nothing here judges."""

"""The report's page, and `serve`: a dashboard and an HTTP API. Nothing loads from elsewhere."""

"""The route from a request to a result, for a model or a folder."""

"""IR passes that only the C back end needs."""

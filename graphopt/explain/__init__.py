"""What a run did, and why: dumps, the report, answers about nodes, and the blame for a failure."""

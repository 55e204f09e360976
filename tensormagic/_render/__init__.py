"""A small document vocabulary, and its text and HTML writers. Nothing here knows torch."""

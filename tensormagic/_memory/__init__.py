"""The memory report, and release."""

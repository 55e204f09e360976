"""The one recorder: which op ran, on what, from which source span, in which module."""

"""Magics, display, hooks and settings: the only code that knows IPython. Importing it must not import torch."""

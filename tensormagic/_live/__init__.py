"""Walks over live objects: names, storages and their holders, autograd nodes. No walk runs user code."""

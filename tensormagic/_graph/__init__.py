"""%tensor_graph: walk, fold, draw."""

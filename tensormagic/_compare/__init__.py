"""%%tensor_compare and %tensor_diff: isolate, run variants, measure, blame."""

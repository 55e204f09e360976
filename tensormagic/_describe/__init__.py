"""One tensor: facts, statistics, storage sharing and pictures. Containers and modules get a row for each tensor."""

"""From ATen graphs to the Graph: the importer, the decomposition policy and the operators."""

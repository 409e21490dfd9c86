"""What every operator is written with: values and their layouts, the graph, and the registry."""

"""The lazy-node IR: element types, scalar algebra, nodes, graphs and type inference."""

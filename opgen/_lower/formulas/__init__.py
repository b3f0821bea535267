"""How each operator is computed: one module for each family, one function for each `Formula.op`."""

"""`grad_bits=8`: gradients that are kept in a byte an element from backward until the step."""

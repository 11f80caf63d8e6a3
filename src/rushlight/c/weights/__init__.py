"""The constant pool, prepacked weights, and the blob that holds them."""

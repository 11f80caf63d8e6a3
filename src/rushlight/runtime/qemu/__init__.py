"""Cross-compiles a model, measures the linked image, and runs it under QEMU."""

"""Links a model as WebAssembly, and runs that under wasmtime."""

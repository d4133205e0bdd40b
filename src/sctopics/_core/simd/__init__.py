"""Infrastructure for kernels: compilation, caching, threads and SIMD vectors."""

"""vLLM as a plain process of the host."""

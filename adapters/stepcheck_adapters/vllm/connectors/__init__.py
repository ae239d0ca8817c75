"""vLLM with KV connectors. Both halves of each are real, down to the calls into CUDA or NIXL."""

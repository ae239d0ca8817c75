"""From a `vllm serve` line to the config that it stands for. No server is started."""

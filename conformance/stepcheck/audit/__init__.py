"""Whether one deployment of vLLM has a defect: the search, with its flags and sizes held fixed."""

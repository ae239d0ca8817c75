"""The model that SGLang believes it serves. Named as its only package of models, it spares SGLang
the import of some 300 others."""

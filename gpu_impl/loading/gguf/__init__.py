"""llama.cpp's GGUF files, as the config, tokenizer and weights of a transformers model."""

"""What llama.cpp's converter made of a model, undone for transformers."""

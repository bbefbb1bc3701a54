"""`sfi_cuda.patch` for Hugging Face transformers."""

"""Model families, the backbones and heads that they build, and Hugging Face folders."""

"""The CUDA driver, NVRTC and the libraries, each imported when first needed."""

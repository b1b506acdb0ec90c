/* NVRTC and hiprtc know size_t without a header. */

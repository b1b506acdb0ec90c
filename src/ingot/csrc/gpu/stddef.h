/* The run-time compilers know size_t without a header. */

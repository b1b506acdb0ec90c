__global__ void scale(ingot_tensor x, double factor, ingot_tensor bias, ingot_tensor y) {
  const int64_t i = ingot_thread();
  if (i >= ingot_count(&x)) return;
  ((float *)y.data)[i] = ((float *)x.data)[i] * factor + (bias.data ? *(float *)bias.data : 0);
}

/* A block for each row. */
__global__ void row_sums(ingot_tensor x, ingot_tensor sums) {
  __shared__ float parts[64];
  const float *row = (const float *)x.data + blockIdx.x * x.shape[1];
  parts[threadIdx.x] = 0;
  for (int64_t i = threadIdx.x; i < x.shape[1]; i += 64) parts[threadIdx.x] += row[i];
  __syncthreads();
  if (threadIdx.x) return;
  for (int i = 1; i < 64; i++) parts[0] += parts[i];
  ((float *)sums.data)[blockIdx.x] = parts[0];
}

__global__ void bump(ingot_tensor x, int64_t step, bool twice) {
  const int64_t i = ingot_thread();
  if (i < ingot_count(&x)) ((float *)x.data)[i] += twice ? 2 * step : step;
}

__global__ void mistyped(ingot_tensor x, float factor, ingot_tensor y) {}

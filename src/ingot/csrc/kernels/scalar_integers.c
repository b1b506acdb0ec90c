/* The kernels on bytes for a CPU without vectors, where tiles must fit its few registers and the
   stack is small. A unit of work is a pixel. */
#include "formats.h"

#if IG_NO_VECTORS

#define PIXELS 4 /* In a tile of the convolution. */
#define STEPS 4 /* Words of the filter in a round of its loop. */
#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)

/* The even or the odd bytes of a word, as two int16. */
IG_INLINE int32_t unsigned_halves(uint32_t word, int part) { return word >> 8 * part & 0x00ff00ff; }

IG_INLINE int32_t signed_halves(uint32_t word, int part) {
#if defined(__ARM_FEATURE_SIMD32)
  int32_t halves;
  if (part) __asm__("sxtb16 %0, %1, ror #8" : "=r"(halves) : "r"(word));
  else __asm__("sxtb16 %0, %1" : "=r"(halves) : "r"(word));
  return halves;
#else
  uint32_t bytes = word >> 8 * part & 0x00ff00ff;
  return bytes | (bytes & 0x00800080) * 0x1fe;
#endif
}

IG_INLINE int32_t dot_halves(int32_t sum, int32_t a, int32_t b) {
#if defined(__ARM_FEATURE_SIMD32)
  __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
#else
  return sum + (int16_t)a * (int16_t)b + (a >> 16) * (b >> 16);
#endif
}

typedef struct {
  int32_t even, odd;
} halves;

IG_INLINE halves next_halves(const halves **from) {
#if defined(__ARM_FEATURE_SIMD32)
  halves next;
  __asm__("ldrd %0, %1, [%2], #8" : "=&r"(next.even), "=&r"(next.odd), "+r"(*from) : "m"(**from));
  return next;
#else
  return *(*from)++;
#endif
}

IG_INLINE float rescale(int32_t sum, float scale, float bias) {
#if defined(__ARM_FEATURE_FMA) && defined(__ARM_FP)
  return __builtin_fmaf(sum, scale, bias);
#else
  return sum * scale + bias;
#endif
}

IG_INLINE uint8_t nearest_byte(float x) {
#if defined(__ARM_FEATURE_SAT) && defined(__ARM_FP) && defined(__arm__)
  int32_t whole;
  __asm__("vcvtr.s32.f32 %1, %1\n\tvmov %0, %1\n\tusat %0, #8, %0" : "=r"(whole), "+t"(x));
  return whole;
#else
  return x > 0 ? x < UINT8_MAX ? (uint8_t)(x + 0x1p23f - 0x1p23f) : UINT8_MAX : 0;
#endif
}

void ig_byte_epilogue(const ig_call *call, const float *tile, int64_t stride, int64_t row,
                      int64_t rows, int64_t column, int64_t columns) {
  const ig_byte_simple *simple = ig_as_bytes(call->simple);
  float low = simple->floats.low, high = simple->floats.high;
  for (size_t r = 0; r < (size_t)rows; r++, tile += stride)
    for (size_t c = 0, at = (row + r) * simple->floats.stride + column; c < (size_t)columns; c++) {
      float sum = tile[c];
      if (simple->residual) sum += simple->residual[at + c] * simple->residual_scales[column + c];
      simple->result[at + c] = nearest_byte(sum > low ? sum < high ? sum : high : low);
    }
}

/* Where the result goes if saturating is all that the epilogue does, or else NULL. */
static uint8_t *plain_result(const ig_call *call, size_t *stride) {
  const ig_byte_simple *simple = call->simple ? ig_as_bytes(call->simple) : NULL;
  if (!simple || simple->residual || simple->floats.low > 0 || simple->floats.high < UINT8_MAX)
    return NULL;
  *stride = simple->floats.stride;
  return simple->result;
}

/* An image, with the first tap of the output pixel in hand. */
typedef struct {
  const ig_conv_axis *axes;
  const uint8_t *image, *border;
  ptrdiff_t batch_stride, at[3];
} cursor;

static cursor first_pixel(const ig_conv_axis *axes, const uint8_t *input, ptrdiff_t batch_stride,
                          const uint8_t *border, size_t row) {
  cursor c = {axes, NULL, border, batch_stride, {0}};
  for (int a = 2; a >= 0; a--)
    c.at[a] = row % (size_t)axes[a].output, row /= (size_t)axes[a].output;
  c.image = (const uint8_t *)((uintptr_t)input + row * batch_stride);
  return c;
}

/* Lists the pixel under each tap, and moves on to the next output. */
static __attribute__((noinline)) void list_taps(cursor *c, const uint8_t **pixels, int step) {
  const ig_conv_axis *axes = c->axes;
#define EACH_TAP(at, a)                                                                        \
  for (ptrdiff_t at = c_at[a], at##_left = axes[a].taps; at##_left > 0;                        \
       at##_left--, at += (ptrdiff_t)axes[a].dilation)
#define OFFSET(at, a) (at * (ptrdiff_t)axes[a].input_stride)
#define IS_INSIDE(at, a) ((size_t)at < (size_t)axes[a].input)
  ptrdiff_t c_at[3];
  for (int a = 0; a < 3; a++) c_at[a] = c->at[a] * (ptrdiff_t)axes[a].step - axes[a].padding;
  EACH_TAP(z, 0) EACH_TAP(y, 1) {
    int has_line = IS_INSIDE(z, 0) && IS_INSIDE(y, 1);
    ptrdiff_t line = OFFSET(z, 0) + OFFSET(y, 1);
    EACH_TAP(x, 2) {
      *pixels = has_line && IS_INSIDE(x, 2) ? c->image + (line + OFFSET(x, 2)) : c->border;
      pixels += step;
    }
  }
  int a = 2;
  for (; a >= 0 && ++c->at[a] == axes[a].output; a--) c->at[a] = 0;
  if (a < 0) c->image = (const uint8_t *)((uintptr_t)c->image + c->batch_stride);
}

/* Widens the patches of a tile's pixels, once for all the columns. */
static __attribute__((noinline)) void widen(const uint8_t *const *pixels, size_t taps, size_t first,
                                            size_t channels, halves *to) {
  for (const uint8_t *const *end = pixels + taps; pixels != end; pixels++)
    for (const uint8_t *from = *pixels + first, *stop = from + channels; from != stop; from += 4) {
      uint32_t word;
      __builtin_memcpy(&word, from, sizeof word);
      *to = (halves){unsigned_halves(word, 0), unsigned_halves(word, 1)};
      to += PIXELS;
    }
}

/* A panel of the filter, and where its results go: to `bytes`, or if that is NULL to `tile`. */
typedef struct {
  const halves *left, *left_end;
  const uint32_t *right;
  const float *scales, *biases;
  size_t columns, stride;
  uint8_t *bytes;
  float tile[PIXELS][IG_PANEL];
} panel;

IG_INLINE void add_word(uint32_t word, const halves **left, int32_t *sum) {
  halves weights = {signed_halves(word, 0), signed_halves(word, 1)};
  EACH_PIXEL {
    halves inputs = next_halves(left);
    sum[p] = dot_halves(dot_halves(sum[p], inputs.even, weights.even), inputs.odd, weights.odd);
  }
}

static __attribute__((noinline)) void multiply_panel(panel *own) {
  for (size_t column = 0; column < own->columns; column++) {
    int32_t sum[PIXELS] = {0};
    const halves *left = own->left, *end = own->left_end;
    const uint32_t *right = own->right + column;
    for (; (size_t)(end - left) % (STEPS * PIXELS); right += IG_PANEL)
      add_word(*right, &left, sum);
    for (; left != end; right += STEPS * IG_PANEL)
      IG_UNROLLED(step, STEPS, STEPS) add_word(right[step * IG_PANEL], &left, sum);
    float scale = own->scales[column], bias = own->biases[column];
    uint8_t *bytes = own->bytes;
    size_t stride = own->stride;
    if (bytes) {
      EACH_PIXEL bytes[column + p * stride] = nearest_byte(rescale(sum[p], scale, bias));
    } else {
      EACH_PIXEL own->tile[p][column] = rescale(sum[p], scale, bias);
    }
  }
}

void ig_integer_conv_divide(const ig_integer_conv_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t taps = ig_count_taps(shape->axes), pixels = ig_count_pixels(shape->batch, shape->axes);
  *work = (ig_work){
      .units = pixels,
      .cost = pixels * taps * shape->groups * shape->input_channels * shape->output_channels,
      .scratch = PIXELS * taps * (shape->input_channels / 4 * sizeof(halves) + sizeof(void *))};
}

void ig_integer_conv_band(const ig_integer_conv_shape *shape, const uint8_t *input,
                          const int8_t *filter, const float *scales, const float *biases,
                          const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                          const ig_call *call, int64_t first_row, int64_t end_row, void *scratch) {
  (void)totals;
  size_t taps = ig_count_taps(shape->axes), channels = shape->input_channels;
  size_t words = taps * channels / 4, outputs = shape->output_channels;
  halves *left = scratch;
  const uint8_t **pixels = (const uint8_t **)(left + PIXELS * words);
  panel own = {.left = left, .left_end = left + PIXELS * words};
  uint8_t *result = plain_result(call, &own.stride);
  cursor c = first_pixel(shape->axes, input, shape->batch_stride, border, first_row);
  for (size_t row = first_row, end = end_row; row < end; row += PIXELS) {
    size_t rows = end - row < PIXELS ? end - row : PIXELS;
    for (size_t p = 0; p < rows; p++) list_taps(&c, pixels + p * taps, 1);
    own.right = (const uint32_t *)filter;
    for (size_t group = 0; group < (size_t)shape->groups; group++) {
      for (size_t p = 0; p < PIXELS; p++)
        widen(pixels + (p < rows ? p : 0) * taps, taps, group * channels, channels, left + p);
      for (size_t done = 0; done < outputs; done += IG_PANEL, own.right += words * IG_PANEL) {
        size_t column = group * outputs + done;
        own.columns = outputs - done < IG_PANEL ? outputs - done : IG_PANEL;
        own.scales = scales + column, own.biases = biases + column;
        own.bytes = result && rows == PIXELS ? result + row * own.stride + column : NULL;
        multiply_panel(&own);
        if (!own.bytes) epilogue(call, *own.tile, IG_PANEL, row, rows, column, own.columns);
      }
    }
  }
}

void ig_integer_conv(const ig_integer_conv_shape *shape, const uint8_t *input, const int8_t *filter,
                     const float *scales, const float *biases, const int32_t *totals,
                     const uint8_t *border, ig_epilogue *epilogue, const ig_call *call,
                     int64_t begin, int64_t end, void *scratch) {
  ig_integer_conv_band(shape, input, filter, scales, biases, totals, border, epilogue, call, begin,
                       end, scratch);
}

/* A tap of a depthwise filter: the pixel under it, and its weight for the first channel. */
typedef struct {
  const uint8_t *pixel;
  const int8_t *weights;
} tap;

/* Sums all taps for `count` adjacent channels, which is a constant. */
IG_INLINE void sum_channels(const tap *taps, const tap *end, size_t channel, int count,
                            int32_t *sum) {
  IG_UNROLLED(i, count, 4) sum[i] = 0;
  do {
    IG_OPAQUE(channel); /* A register for its multiple would spill another. */
    const uint8_t *pixel = taps->pixel + channel;
    const int8_t *weights = taps->weights + 4 * channel;
    IG_OPAQUE(pixel);
    IG_OPAQUE(weights);
    IG_UNROLLED(i, count, 4) sum[i] += pixel[i] * weights[4 * i];
  } while (++taps != end);
}

/* Up to a panel of one pixel's channels, which go to `bytes`, or if that is NULL to `tile`. */
static __attribute__((noinline)) void convolve_channels(const tap *taps, const tap *end,
                                                        size_t first, size_t last,
                                                        const ig_scaling *scaling, uint8_t *bytes,
                                                        float *tile) {
  size_t channel = first;
  int32_t sum[4];
  for (; bytes && channel + 4 <= last; channel += 4) {
    sum_channels(taps, end, channel, 4, sum);
    const float *scales = scaling->scales + channel, *biases = scaling->biases + channel;
    IG_OPAQUE(scales);
    IG_OPAQUE(biases);
    IG_UNROLLED(i, 4, 4) bytes[channel + i] = nearest_byte(rescale(sum[i], scales[i], biases[i]));
  }
  for (; channel < last; channel++) {
    sum_channels(taps, end, channel, 1, sum);
    float real = rescale(sum[0], scaling->scales[channel], scaling->biases[channel]);
    if (bytes) bytes[channel] = nearest_byte(real);
    else tile[channel - first] = real;
  }
}

void ig_integer_depthwise_divide(const ig_integer_depthwise_shape *shape, const ig_cpu *cpu,
                                 ig_work *work) {
  (void)cpu;
  int64_t taps = ig_count_taps(shape->axes), pixels = ig_count_pixels(shape->batch, shape->axes);
  *work = (ig_work){
      .units = pixels, .cost = 4 * pixels * taps * shape->channels, .scratch = taps * sizeof(tap)};
}

void ig_integer_depthwise_band(const ig_integer_depthwise_shape *shape, const uint8_t *input,
                               const int8_t *filter, const float *scales, const float *biases,
                               const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                               const ig_call *call, int64_t first_row, int64_t end_row,
                               void *scratch) {
  const ig_scaling scaling = {.scales = scales, .biases = biases, .totals = totals};
  size_t count = ig_count_taps(shape->axes), across = shape->axes[2].taps, stride = 0;
  size_t channels = shape->channels, padded = (channels + IG_PANEL - 1) / IG_PANEL * IG_PANEL;
  tap *taps = scratch;
  for (size_t at = 0, outer = 0; at < count; outer = ++at / across)
    taps[at].weights = filter + (outer / 4 * across + at % across) * padded * 4 + outer % 4;
  uint8_t *result = plain_result(call, &stride);
  cursor c = first_pixel(shape->axes, input, shape->batch_stride, border, first_row);
  for (size_t row = first_row, end = end_row; row < end; row++) {
    list_taps(&c, &taps->pixel, sizeof(tap) / sizeof taps->pixel);
    if (result)
      convolve_channels(taps, taps + count, 0, channels, &scaling, result + row * stride, NULL);
    for (size_t first = 0; !result && first < channels; first += IG_PANEL) {
      size_t last = channels - first < IG_PANEL ? channels : first + IG_PANEL;
      float tile[IG_PANEL];
      convolve_channels(taps, taps + count, first, last, &scaling, NULL, tile);
      epilogue(call, tile, IG_PANEL, row, 1, first, last - first);
    }
  }
}

void ig_integer_depthwise(const ig_integer_depthwise_shape *shape, const uint8_t *input,
                          const int8_t *filter, const float *scales, const float *biases,
                          const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                          const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  ig_integer_depthwise_band(shape, input, filter, scales, biases, totals, border, epilogue, call,
                            begin, end, scratch);
}

#endif

/* Convolution to few channels, with neighbouring pixels in the lanes.

   The GEMM's operands trade places: the filter is A, and B has a row for each tap and input
   channel, which is a stretch of an input line. A unit copies the lines that it needs into scratch,
   one row for each channel and with their padding, so the microkernel meets no border. */
#include "microkernel.h"
#include "planar_winograd.h"

/* The slots of `ig_work.block`: the output lines of a unit, its pixels in each, and the bytes at
   the start of the scratch that are for Winograd's method, if that is used. */
enum { LINES, PIXELS, PATCH_BYTES };

#define TILE_ROWS (3 * IG_MR)
#define TILE_PIXELS 128
#define MAX_PIXELS 512
#define MAX_LINES 32

/* The copied input of a unit is [copies][lines][channels][pitch] reals. Normally one copy serves
   all the taps across a line, each at its own offset. With a step or wide gaps, each has one. */
typedef struct {
  int64_t copies, lines, length, pitch;
  int64_t line_size, copy_size, size;
} layout;

static layout lay_out(const ig_planar_shape *shape, int64_t lines, int64_t pixels) {
  const ig_conv_axis *down = &shape->axes[1], *across = &shape->axes[2];
  int shares = across->step == 1 && across->dilation <= pixels;
  layout s = {.copies = shares ? 1 : across->taps,
              .lines = (lines - 1) * down->step + down->taps,
              .length = pixels + (shares ? (across->taps - 1) * across->dilation : 0)};
  s.pitch = ig_dense_stride(s.length + IG_LANES);
  s.line_size = shape->input_channels * s.pitch;
  s.copy_size = s.lines * s.line_size;
  s.size = s.copies * s.copy_size;
  return s;
}

static int64_t scratch_bytes(const ig_planar_shape *shape, int64_t lines, int64_t pixels) {
  return lay_out(shape, lines, pixels).size * sizeof(ig_real) +
         shape->axes[2].taps * sizeof(ig_span);
}

__attribute__((cold)) void ig_planar_divide(const ig_planar_shape *shape, const ig_cpu *cpu,
                                            ig_work *work) {
  const ig_conv_axis *down = &shape->axes[1], *across = &shape->axes[2];
  int64_t images = shape->batch * shape->groups, room = ig_l2_reals(cpu, 2);
  *work = (ig_work){0};
  if (!images || !shape->output_channels || !down->output || !across->output) return;

  int64_t patch_bytes = IG_WINOGRAD_PLANES ? ig_patch_scratch(shape) : 0;
  int64_t multiple = patch_bytes ? IG_PATCH_SIDE : 1; /* Of a unit's lines. */
  int64_t widest = MAX_PIXELS, tallest = 1;
  while (widest > IG_STRIP && lay_out(shape, multiple, widest).size > room) widest /= 2;
  int64_t pieces = ig_ceil_div(across->output, widest);
  if (images * down->output < 4 * cpu->threads) pieces = ig_round_up(pieces, cpu->threads);
  int64_t pixels = ig_round_up(ig_ceil_div(across->output, pieces), IG_PANEL);
  pieces = ig_ceil_div(across->output, pixels);
  /* Output lines share a unit if they share input lines. */
  if (down->dilation == 1 && down->step < down->taps) {
    int64_t shares = ig_ceil_div(4 * cpu->threads, images * pieces);
    int64_t most = ig_smaller(MAX_LINES, ig_ceil_div(down->output, shares));
    while (tallest * multiple < most &&
           lay_out(shape, (tallest + 1) * multiple, pixels).size <= room)
      tallest++;
  }
  int64_t height = ig_ceil_div(down->output, multiple);
  int64_t lines =
      multiple * ig_ceil_div(height, ig_round_up(ig_ceil_div(height, tallest), cpu->threads));
  work->block[PATCH_BYTES] = patch_bytes;
  work->block[LINES] = lines;
  work->block[PIXELS] = pixels;
  work->units = images * ig_ceil_div(down->output, lines) * pieces;
  int64_t depth = down->taps * across->taps * shape->input_channels;
  work->cost = images * down->output * ig_ceil_div(across->output, IG_LANES) *
               (shape->output_channels + 1) * (depth + 4) / 2;
  work->scratch = patch_bytes + scratch_bytes(shape, lines, pixels);
  /* A taller unit fits `room`. The shortest is largest at the end of a layout's range. */
  int64_t unshared = ig_smaller((across->dilation - 1) & -IG_PANEL, widest);
  int64_t shortest =
      ig_larger(scratch_bytes(shape, multiple, widest), scratch_bytes(shape, 1, unshared));
  work->most_scratch =
      patch_bytes + ig_larger(shortest, room * sizeof(ig_real) + across->taps * sizeof(ig_span));
}

typedef struct {
  const ig_planar_shape *shape;
  layout space;
  ig_real *copied;
  const ig_real *input, *filter; /* Of the unit's image and group. */
  int64_t x, pixels;           /* Its first output pixel in a line, and how many it has. */
  int in_place;
  ig_epilogue *epilogue;
  const ig_call *call;
} unit;

static void clear(ig_real *row, int64_t rows, int64_t pitch, int64_t from, int64_t to) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t at = from; at < to; at += IG_LANES)
      ig_store(row + r * pitch + at, ig_in_register((ig_vec){0}));
}

/* Copies input line `y` to place `line` of each copy. */
static void copy_line(const unit *u, int64_t y, int64_t line) {
  const ig_planar_shape *shape = u->shape;
  const ig_conv_axis *down = &shape->axes[1], *across = &shape->axes[2];
  int64_t channels = shape->input_channels, length = u->space.length, pitch = u->space.pitch;
  for (int64_t tap = 0; tap < u->space.copies; tap++) {
    ig_real *to = u->copied + tap * u->space.copy_size + line * u->space.line_size;
    int64_t x = u->x * across->step - across->padding + tap * across->dilation;
    ig_range inside = {0, 0};
    if (ig_is_inside(down, y)) inside = ig_clip(x, across->step, length, across->input);
    clear(to, channels, pitch, 0, inside.from);
    clear(to, channels, pitch, inside.to, length);
    if (inside.from == inside.to) continue;
    int64_t offset =
        y * down->input_stride + (x + inside.from * across->step) * across->input_stride;
    ig_block block = ig_real_block(u->input + offset, channels, inside.to - inside.from,
                                    shape->channel_stride, across->step * across->input_stride);
    ig_pack_block(&block, to + inside.from, pitch);
  }
}

/* Whether the unit's input is as good as a copy: dense rows, few enough to share a cache set, and
   no padding under its pixels. A last vector that is not full starts earlier instead. */
static int reads_in_place(const unit *u, int64_t y) {
  const ig_conv_axis *down = &u->shape->axes[1], *across = &u->shape->axes[2];
  int64_t last_tile = (u->pixels - 1) / TILE_PIXELS * TILE_PIXELS;
  int64_t first = u->x - across->padding + ig_smaller(last_tile - (-u->pixels & (IG_LANES - 1)), 0);
  int64_t end = u->x - across->padding + u->pixels + (across->taps - 1) * across->dilation;
  return across->step == 1 && across->input_stride == 1 && first >= 0 && end <= across->input &&
         down->taps == 1 && ig_is_inside(down, y) && u->shape->input_channels <= IG_PANEL;
}

/* Points the tile at the filter of the outputs from `output` on. Each tap across is a span. */
static void aim_spans(const unit *u, int64_t output, ig_span *spans, ig_tile *tile) {
  const ig_conv_axis *across = &u->shape->axes[2];
  int64_t count = across->taps, length = u->shape->axes[1].taps * u->shape->input_channels;
  int64_t tap_stride = u->space.copies > 1 && !u->in_place ? u->space.copy_size : across->dilation;
  tile->left_stride = count * length;
  tile->row_bytes = (u->in_place ? u->shape->channel_stride : u->space.pitch) * sizeof(ig_real);
  if (length == 1) { /* The taps themselves are evenly spaced rows of B. */
    length = count, count = 1;
    tile->row_bytes = tap_stride * sizeof(ig_real);
  }
  for (int64_t tap = 0; tap < count; tap++) {
    for (int r = 0; r < IG_MR; r++)
      spans[tap].rows[r] = ig_moved(u->filter, (output + r) * tile->left_stride + tap * length);
    spans[tap].right = tap * tap_stride * sizeof(ig_real);
    spans[tap].length = length;
  }
  tile->spans = spans;
  tile->spans_end = spans + count;
}

/* Where the unit's stretch of input line `y` starts. */
static const ig_real *input_line(const unit *u, int64_t y) {
  const ig_conv_axis *axes = u->shape->axes;
  int64_t x = u->x * axes[2].step - axes[2].padding;
  return ig_moved(u->input, y * axes[1].input_stride + x * axes[2].input_stride);
}

/* Computes some outputs of a line from `right`, and prefetches the line that is copied next. */
static void run_line(const unit *u, ig_tile *tile, const ig_real *right, const ig_real *next,
                     int64_t row) {
  const ig_conv_axis *axes = u->shape->axes;
  for (int64_t x = 0; x < u->pixels; x += TILE_PIXELS) {
    int64_t pixels = ig_smaller(TILE_PIXELS, u->pixels - x);
    int64_t repeated = u->in_place ? -pixels & (IG_LANES - 1) : 0;
    tile->columns = pixels + repeated;
    tile->right = (const char *)ig_moved(right, x - repeated);
    tile->period = 0;
    if (next)
      ig_aim_prefetch(tile, (uintptr_t)ig_moved(next, x),
                      u->shape->channel_stride * sizeof(ig_real),
                      tile->rows * axes[1].taps * axes[2].taps);
    ig_microkernel(tile);
    u->epilogue(u->call, tile->sums + repeated, TILE_PIXELS, row, tile->rows, u->x + x, pixels);
  }
}

/* A NaN or an infinity has spread over its patch. The plain method shows where it belongs. */
__attribute__((cold)) static void mend_patch(const unit *u, ig_tile *tile, ig_patch_lines from,
                                             ig_real *patch) {
  tile->columns = from.pixels;
  tile->period = 0;
  for (int line = 0; line < IG_PATCH_SIDE; line++) {
    tile->right = (const char *)(from.start + line * u->space.line_size);
    ig_microkernel(tile);
    for (int64_t row = 0; row < tile->rows; row++, patch += IG_PATCH_PIXELS)
      for (int64_t x = 0; x < from.pixels; x++)
        if (patch[x] - patch[x] != 0) patch[x] = tile->sums[row * TILE_PIXELS + x];
  }
}

/* Like `run_line`, for IG_PATCH_SIDE lines. */
static void run_patches(const unit *u, ig_tile *tile, const ig_real *right, const ig_real *next,
                        int64_t row, ig_real *patch) {
  for (int64_t x = 0; x < u->pixels; x += IG_PATCH_PIXELS) {
    ig_patch_lines from = {right + x, u->space.line_size, u->space.pitch,
                           ig_smaller(IG_PATCH_PIXELS, u->pixels - x)};
    if (!ig_run_patch(u->shape, from, next ? ig_moved(next, x) : NULL, patch))
      mend_patch(u, tile, from, patch);
    for (int line = 0; line < IG_PATCH_SIDE; line++)
      u->epilogue(u->call, patch + line * tile->rows * IG_PATCH_PIXELS, IG_PATCH_PIXELS,
                  row + line * u->shape->groups * tile->rows, tile->rows, u->x + x, from.pixels);
  }
}

void ig_planar(const ig_planar_shape *shape, const ig_real *input, const ig_real *filter,
               ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
               void *scratch) {
  const ig_conv_axis *down = &shape->axes[1], *across = &shape->axes[2];
  int64_t lines = call->work->block[LINES], pixels = call->work->block[PIXELS];
  int64_t patch_bytes = IG_WINOGRAD_PLANES ? call->work->block[PATCH_BYTES] : 0;
  int64_t outputs = shape->output_channels;
  int64_t depth = down->taps * across->taps * shape->input_channels;
  int prefetches = down->output > 1 && across->step * across->input_stride == 1;
  unit u = {.shape = shape,
            .space = lay_out(shape, lines, pixels),
            .copied = (ig_real *)((char *)scratch + patch_bytes),
            .epilogue = epilogue,
            .call = call};
  ig_span *spans = (ig_span *)(u.copied + u.space.size);
  _Alignas(IG_CACHE_LINE) ig_real sums[TILE_ROWS * TILE_PIXELS];
  ig_tile tile = {.left_step = 1,
                  .format = IG_REAL,
                  .panel_bytes = IG_PANEL_ROW_BYTES,
                  .sums = sums,
                  .stride = TILE_PIXELS};
  for (int64_t index = begin; index < end; index++) {
    int64_t image = index, group = ig_split_digit(&image, shape->groups);
    u.x = ig_split_digit(&image, ig_ceil_div(across->output, pixels)) * pixels;
    u.pixels = ig_smaller(pixels, across->output - u.x);
    int64_t top = ig_split_digit(&image, ig_ceil_div(down->output, lines)) * lines;
    int64_t y = top * down->step - down->padding;
    u.input = ig_moved(input, image * shape->batch_stride +
                                  group * shape->input_channels * shape->channel_stride);
    u.filter = filter + group * outputs * depth;
    u.in_place = reads_in_place(&u, y);
    int64_t count = ig_smaller(lines, down->output - top);
    int64_t in_patches = patch_bytes ? count & -IG_PATCH_SIDE : 0;
    if (in_patches) ig_prepare_patches(shape, u.filter, scratch);
    for (int64_t line = 0, copied = 0, height; line < count; line += height) {
      int is_patch = in_patches && line < in_patches;
      height = is_patch ? IG_PATCH_SIDE : 1;
      for (; !u.in_place && copied < (line + height - 1) * down->step + down->taps; copied++)
        copy_line(&u, y + copied * down->dilation, copied);
      const ig_real *right =
          u.in_place ? input_line(&u, y) : u.copied + line * down->step * u.space.line_size;
      const ig_real *next =
          prefetches ? input_line(&u, y + ig_larger(copied, 1) * down->dilation) : NULL;
      int64_t row = ((image * down->output + top + line) * shape->groups + group) * outputs;
      for (int64_t output = 0; output < outputs; output += TILE_ROWS) {
        if (line == 0 || outputs > TILE_ROWS) aim_spans(&u, output, spans, &tile);
        tile.rows = ig_smaller(TILE_ROWS, outputs - output);
        if (is_patch) run_patches(&u, &tile, right, next, row, scratch);
        else run_line(&u, &tile, right, next, row + output);
      }
    }
  }
}

/* A unit of work is a band of the last stage's lines. Each earlier stage has a window in scratch,
   which holds the lines of its result that the next stage is about to read. Lines that two bands
   need slide to the window's start, so a thread computes nothing twice.

   A stage gets the address at which its whole operand would start, if the window were a part of
   that. So neither the hot kernels nor the epilogues know of windows. */
#include "chain.h"

#include "tiles.h"

/* The slots of `ig_work.block`. Each window has one, with its size in bytes. */
enum { BAND, L2_BYTES, FIRST_WINDOW };

/* The start of a thread's scratch. The windows follow, and then the stages' own scratch. */
typedef struct {
  _Alignas(IG_CACHE_LINE) ig_work works[IG_MOST_STAGES];
  ig_range held[IG_MOST_STAGES];
  char *windows[IG_MOST_STAGES];
} chain_state;

static int64_t line_elements(const ig_stage *stage) {
  return stage->lines.line_rows * stage->lines.width;
}

static int64_t line_bytes(const ig_stage *stage) {
  return line_elements(stage) * stage->lines.element_bytes;
}

static int64_t count_lines(const ig_stage *stage) {
  return stage->lines.rows / stage->lines.line_rows;
}

/* The offset in a stage's input of the line that lies `below` the first that `line` needs. */
static int64_t input_offset(const ig_lines *s, int64_t line, int64_t below) {
  int64_t in_image = ig_split_digit(&line, s->in_image) * s->step - s->padding + below;
  return (line * s->input_in_image + ig_within(in_image, 0, s->input_in_image)) * s->input_line;
}

/* The lines of the stage before that some lines of `stage` need. */
static ig_range lines_needed(const ig_stage *stage, ig_range lines) {
  int64_t from = input_offset(&stage->lines, lines.from, 0);
  int64_t to = input_offset(&stage->lines, lines.to - 1, stage->lines.reach);
  return (ig_range){from / line_elements(stage - 1), ig_ceil_div(to, line_elements(stage - 1))};
}

/* Sizes each window for the band that needs the most of it, and returns the bytes of all. */
static int64_t size_windows(const ig_stage *stages, int count, int64_t band, int64_t *bytes) {
  int64_t total = 0, lines = count_lines(&stages[count - 1]);
  for (int i = 0; i < count - 1; i++) bytes[i] = 0;
  for (int64_t first = 0; first < lines; first += band) {
    ig_range range = {first, ig_smaller(first + band, lines)};
    for (int i = count - 2; i >= 0 && range.from < range.to; i--) {
      range = lines_needed(&stages[i + 1], range);
      int64_t needed = (range.to - range.from) * line_bytes(&stages[i]);
      bytes[i] = ig_larger(bytes[i], ig_round_up(needed, IG_CACHE_LINE));
    }
  }
  for (int i = 0; i < count - 1; i++) total += bytes[i];
  return total;
}

/* A band should be a multiple of this many lines of the last stage. If that stage takes single
   rows, a band then ends where a line of an earlier stage does, or else where a tile does. */
static int64_t band_multiple(const ig_stage *stages, int count) {
  const ig_lines *last = &stages[count - 1].lines;
  if (last->line_rows > 1) return 1;
  for (int i = count - 2; i >= 0 && stages[i].lines.rows == last->rows; i--)
    if (stages[i].lines.line_rows > 1) return stages[i].lines.line_rows;
  return 2 * IG_MR;
}

/* The tallest band whose windows take half of L2, lowered so that the threads get equal shares. */
static int64_t choose_band(const ig_stage *stages, int count, const ig_cpu *cpu) {
  int64_t multiple = band_multiple(stages, count), bytes[IG_MOST_STAGES];
  int64_t pieces = ig_ceil_div(count_lines(&stages[count - 1]), multiple);
  int64_t fits = 1, too_tall = ig_ceil_div(pieces, cpu->threads) + 1;
  while (too_tall - fits > 1) {
    int64_t middle = (fits + too_tall) / 2;
    if (size_windows(stages, count, middle * multiple, bytes) <= cpu->l2_bytes / 2) fits = middle;
    else too_tall = middle;
  }
  int64_t bands = ig_round_up(ig_ceil_div(pieces, fits), cpu->threads);
  return ig_ceil_div(pieces, bands) * multiple;
}

__attribute__((cold)) void ig_chain_divide(const ig_stage *stages, int count, const int64_t *sizes,
                                           const ig_cpu *cpu, ig_work *work) {
  *work = (ig_work){0};
  for (int i = 0; i < count; i++)
    if (stages[i].lines.rows == 0) return;
  int64_t band = work->block[BAND] = choose_band(stages, count, cpu), stage_scratch = 0;
  work->block[L2_BYTES] = cpu->l2_bytes;
  work->units = ig_ceil_div(count_lines(&stages[count - 1]), band);
  for (int i = 0; i < count; i++) {
    ig_work own = {0};
    stages[i].kernel.divide(sizes, &(ig_cpu){1, cpu->l2_bytes}, &own);
    work->cost += own.cost;
    stage_scratch = ig_larger(stage_scratch, ig_larger(own.scratch, own.most_scratch));
  }
  int64_t windows = size_windows(stages, count, band, work->block + FIRST_WINDOW);
  work->scratch = sizeof(chain_state) + windows + stage_scratch;
  work->most_scratch = work->scratch + cpu->l2_bytes / 2;
}

typedef struct {
  const ig_stage *stages;
  const ig_call *call;
  chain_state *state;
  void *stage_scratch;
  int resumes;
} job;

/* Where a stage's whole result would start. */
static void *origin(const job *j, int stage) {
  int64_t before = j->state->held[stage].from * line_bytes(&j->stages[stage]);
  return (void *)((uintptr_t)j->state->windows[stage] - before);
}

static void compute(const job *j, int stage, ig_range lines);

/* Makes a stage's window hold these lines. None of them comes before those that it holds. */
static void fill_window(const job *j, int stage, ig_range lines) {
  ig_range *held = &j->state->held[stage];
  char *window = j->state->windows[stage];
  int64_t line = line_bytes(&j->stages[stage]), kept = ig_larger(held->to - lines.from, 0);
  if (kept) __builtin_memmove(window, window + (lines.from - held->from) * line, kept * line);
  *held = lines;
  if (lines.from + kept < lines.to) compute(j, stage, (ig_range){lines.from + kept, lines.to});
}

static void compute(const job *j, int number, ig_range lines) {
  const ig_stage *stage = &j->stages[number];
  if (number > 0) fill_window(j, number - 1, lines_needed(stage, lines));
  void *operands[IG_MOST_STAGE_OPERANDS];
  for (int i = 0; i < stage->operand_count; i++) {
    int source = stage->operands[i];
    operands[i] = source >= 0 ? j->call->operands[source]
                              : origin(j, source == IG_OWN_WINDOW ? number : number - 1);
  }
  ig_call call = *j->call;
  call.operands = operands;
  call.work = &j->state->works[number];
  call.resumes = j->resumes;
  int64_t rows = stage->lines.line_rows;
  stage->kernel.run(&call, lines.from * rows, lines.to * rows, j->stage_scratch);
}

void ig_chain(const ig_stage *stages, int count, const ig_call *call, int64_t begin, int64_t end,
              void *scratch) {
  const int64_t *blocking = call->work->block;
  chain_state *state = scratch;
  char *next = (char *)(state + 1);
  for (int i = 0; i < count; i++) {
    state->windows[i] = next;
    if (i < count - 1) next += blocking[FIRST_WINDOW + i];
    if (call->resumes) continue;
    state->held[i] = (ig_range){0, 0};
    stages[i].kernel.divide(call->sizes, &(ig_cpu){1, blocking[L2_BYTES]}, &state->works[i]);
  }
  job j = {stages, call, state, next, call->resumes};
  int64_t band = blocking[BAND], lines = count_lines(&stages[count - 1]);
  for (int64_t unit = begin; unit < end; unit++, j.resumes = 1)
    compute(&j, count - 1, (ig_range){unit * band, ig_smaller((unit + 1) * band, lines)});
}

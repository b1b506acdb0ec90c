/* Decodes and validates a plan's bytecode. In a plan that it accepts, every index is in range.
   Whatever depends on the sizes of a call is left for executor.c to check. */
#include "plan.h"

typedef const ig_table_entry table_type[];
extern table_type IG_IN_EACH_VARIANT(, kernel_table);

enum { MAX_ENTRIES = 4096, MAX_NEEDS = 1 << 16 };

/* A program's allocations form a linked list, so that they are freed together. */
typedef union block {
  union block *previous;
  max_align_t alignment;
} block;

typedef struct {
  ig_program program; /* First, so that a pointer to it can be cast to its owner. */
  block *latest;
} owner;

typedef struct {
  const char *options; /* NULL once they have been added to `advice`. */
  int index; /* Its index in the kernel table, or -1 if the runtime lacks it. */
} need;

/* The decoder's state. Errors are sticky: after one, numbers read as 0 and lists as empty. */
typedef struct {
  const unsigned char *at, *end;
  ingot_status status;
  owner *owner;
  const ig_table_entry *table;
  const char *strings;
  int text_bytes, need_count;
  need *needs;
  ig_bytecode_entry *entry;
  int size_count, step_count, max_operands; /* Running totals for `entry`. */
  int has_data_sizes; /* Whether any entry point needs data_sizes.c. */
  int uses_data; /* Whether the routine so far has a size from data. */
  enum { MISSING_NONE, MISSING_LISTED, MISSING_MORE } missing;
  char advice[320]; /* The options that would add what is missing, as many as fit. */
} reader;

IG_COLD static int require(reader *in, int condition) {
  if (!condition && !in->status) in->status = INGOT_ERROR_FILE;
  return !in->status;
}

/* Reads a zigzag-encoded LEB128 number. */
IG_COLD static int64_t read_number(reader *in) {
  uint64_t bits = 0;
  for (int shift = 0; require(in, in->at < in->end && shift < 64); shift += 7) {
    bits |= (uint64_t)(*in->at & 127) << shift;
    if (*in->at++ < 128) return (int64_t)(bits >> 1 ^ -(bits & 1));
  }
  return 0;
}

IG_COLD static int64_t read_between(reader *in, int64_t low, int64_t high) {
  int64_t number = read_number(in);
  return require(in, low <= number && number <= high) ? number : 0;
}

IG_COLD static int read_index(reader *in, int count) { return read_between(in, 0, count - 1); }

IG_COLD static int read_value(reader *in) { return read_index(in, in->entry->formula_count); }

IG_COLD static int varies(const reader *in, int value) {
  return in->status ? 0 : in->entry->formulas[value].varies;
}

/* Returns whether a value in a routine depends on a counter, and notes if it depends on data. */
IG_COLD static int counts(reader *in, int value) {
  in->uses_data |= varies(in, value) & IG_WITH_DATA;
  return varies(in, value) & IG_WITH_COUNTER;
}

/* Reads the number of a value that stays the same throughout a run. */
IG_COLD static int read_fixed_value(reader *in) {
  int found = read_value(in);
  require(in, !varies(in, found));
  return found;
}

IG_COLD static const char *read_text(reader *in) {
  int offset = read_index(in, in->text_bytes);
  return in->status ? "" : in->strings + offset;
}

IG_COLD static void *allocate(reader *in, size_t bytes) {
  block *made = in->status ? NULL : calloc(1, sizeof(block) + bytes);
  if (!made) {
    if (!in->status) in->status = INGOT_ERROR_MEMORY;
    return NULL;
  }
  made->previous = in->owner->latest;
  in->owner->latest = made;
  return made + 1;
}

/* Reads the length of a list, and makes room for its items. */
IG_COLD static void *read_list(reader *in, int *count, size_t item_bytes) {
  *count = read_between(in, 0, in->end - in->at);
  require(in, *count <= INT_MAX / (int)item_bytes);
  void *items = allocate(in, *count * item_bytes);
  if (!items) *count = 0;
  return items;
}

/* Reads the length of a list into `count`, allocates `items`, and loops over them. */
#define EACH(item, items, count)                                                          \
  for (__typeof__(items) item = (items) = read_list(in, &(count), sizeof *(items));            \
       !in->status && item < (items) + (count); item++)

/* Returns the index in the kernel table of need `number`, or -1. If the need is missing and
   required, the options that would add it are recorded for the error message. */
IG_COLD static int resolve_need(reader *in, int number, int is_required) {
  if (in->status) return -1;
  need *wanted = &in->needs[number];
  if (wanted->index >= 0 || !is_required || !wanted->options) return wanted->index;
  char item[sizeof in->advice];
  snprintf(item, sizeof item, " %.300s,", wanted->options);
  wanted->options = NULL;
  if (in->missing == MISSING_NONE) in->missing = MISSING_LISTED;
  if (strstr(in->advice, item)) return -1;
  if (strlen(in->advice) + strlen(item) < sizeof in->advice) strcat(in->advice, item);
  else in->missing = MISSING_MORE;
  return -1;
}

IG_COLD static void read_formulas(reader *in) {
  ig_bytecode_entry *entry = in->entry;
  EACH(formula, entry->formulas, entry->formula_count) {
    int earlier = formula - entry->formulas, operation = read_index(in, IG_OPERATIONS);
    formula->operation = operation;
    int is_leaf = operation < IG_ADD || operation == IG_LIMIT;
    formula->left = is_leaf ? read_number(in) : read_index(in, earlier);
    formula->right = read_index(in, is_leaf ? 1 : earlier);
    formula->varies = is_leaf ? (operation == IG_COUNTER ? IG_WITH_COUNTER : 0)
                              : varies(in, formula->left) | varies(in, formula->right);
    in->has_data_sizes |= operation >= IG_LIMIT;
    if (operation == IG_DATA_SIZE && require(in, !formula->varies)) formula->varies = IG_WITH_DATA;
  }
  entry->varying = allocate(in, entry->formula_count * sizeof(int));
  for (int i = 0; i < entry->formula_count; i++)
    if (varies(in, i)) entry->varying[entry->varying_count++] = i;
}

/* Lists the limits. Returns the entry's sizes from data, or NULL if it has none. */
IG_COLD static const ig_data_sizes *find_data_sizes(reader *in) {
  ig_bytecode_entry *entry = in->entry;
  ig_limit *limits = allocate(in, entry->formula_count * sizeof *limits);
  int is_needed = 0;
  for (int i = 0; limits && i < entry->formula_count; i++) {
    const ig_formula *formula = &entry->formulas[i];
    is_needed |= formula->operation >= IG_LIMIT;
    if (formula->operation == IG_LIMIT)
      limits[entry->data_sizes.limit_count++] = (ig_limit){i, formula->left != 0};
  }
  entry->data_sizes.limits = limits;
  return is_needed ? &entry->data_sizes : NULL;
}

IG_COLD static void read_signature(reader *in, ig_entry *entry) {
  ig_bytecode_entry *bytecode = in->entry;
  ig_port *ports;
  int port_count, dim_count = 0;
  EACH(port, ports, port_count) {
    port->name = read_text(in);
    port->dtype = read_index(in, IG_FLOAT64 + 1);
    port->mutated = read_index(in, 2);
    dim_count += port->rank = read_index(in, INGOT_MAX_RANK + 1);
  }
  entry->ports = ports;
  entry->input_count = read_index(in, port_count + 1);
  entry->output_count = port_count - entry->input_count;
  EACH(dim, bytecode->dims, bytecode->dim_count)
    *dim = dim - bytecode->dims < dim_count ? read_fixed_value(in) : read_value(in);
  bytecode->data_sizes.shapes_outputs = bytecode->dim_count > dim_count;
  require(in, bytecode->dim_count == dim_count << bytecode->data_sizes.shapes_outputs);
  bytecode->dim_count = dim_count;

  ig_symbol *symbols;
  EACH(symbol, symbols, entry->symbol_count) {
    symbol->name = read_text(in);
    symbol->slot = read_fixed_value(in);
    symbol->input = read_index(in, entry->input_count);
    symbol->axis = read_index(in, in->status ? 0 : ports[symbol->input].rank);
    symbol->scale = read_between(in, 1, IG_MAX_EXTENT);
    symbol->offset = read_between(in, -IG_MAX_EXTENT, IG_MAX_EXTENT);
    symbol->min = read_between(in, 0, IG_MAX_EXTENT);
    symbol->max = read_between(in, symbol->min, INT64_MAX);
  }
  entry->symbols = symbols;
  EACH(condition, bytecode->conditions, bytecode->condition_count) {
    condition->margin = read_fixed_value(in);
    condition->text = read_text(in);
  }
}

IG_COLD static void read_instruction(reader *in, ig_instruction *instruction, int parameter_count,
                                     int is_required) {
  int number = resolve_need(in, read_index(in, in->need_count), is_required);
  const ig_table_entry *kernel = instruction->entry = number < 0 ? NULL : &in->table[number];
  require(in, !kernel || kernel->kind == IG_KERNEL);
  instruction->site = read_index(in, IG_MAX_SITES);
  int counters = kernel ? kernel->counters : INT_MAX;
  EACH(size, instruction->sizes, instruction->size_count) {
    *size = read_between(in, -in->need_count, in->entry->formula_count - 1);
    int is_counter = instruction->sizes + instruction->size_count - size <= counters;
    /* Work is divided once for all iterations of a loop, so only counters may vary. */
    if (*size >= 0) require(in, !counts(in, *size) || is_counter);
    else if ((*size = -1 - resolve_need(in, -1 - *size, is_required)) == 0)
      *size = -1; /* The runtime lacks it, and 0 would name a value. */
  }
  EACH(operand, instruction->operands, instruction->operand_count) {
    operand->source = read_index(in, IG_FIRST_PARAMETER + parameter_count);
    instruction->varies |= counts(in, operand->start = read_value(in));
  }
  require(in, !kernel || !counters || !instruction->varies);
  instruction->varies |= counters > 0;
}

IG_COLD static void read_routine(reader *in, ig_routine *routine) {
  in->uses_data = 0;
  EACH(parameter, routine->parameters, routine->parameter_count) {
    parameter->dtype = read_index(in, IG_FLOAT64 + 1);
    parameter->is_written = read_index(in, 2);
    require(in, !counts(in, parameter->bytes = read_value(in)));
  }
  ig_instruction *compiled = allocate(in, sizeof *compiled);
  if (!compiled) return;
  read_instruction(in, compiled, routine->parameter_count, 0);
  routine->temporary = read_fixed_value(in);
  EACH(instruction, routine->instructions, routine->instruction_count)
    read_instruction(in, instruction, routine->parameter_count, !compiled->entry);
  if (compiled->entry)
    routine->instructions = compiled, routine->instruction_count = 1, routine->temporary = -1;

  routine->has_data_sizes = in->uses_data;
  routine->fillers_at = in->size_count;
  in->size_count += routine->parameter_count;
  if (in->max_operands < routine->parameter_count) in->max_operands = routine->parameter_count;
  for (int i = 0; i < routine->instruction_count; i++) {
    ig_instruction *instruction = &routine->instructions[i];
    instruction->step = in->step_count++;
    instruction->first_size = in->size_count;
    in->size_count += instruction->size_count;
    if (in->max_operands < instruction->operand_count)
      in->max_operands = instruction->operand_count;
  }
}

IG_COLD static void read_action(reader *in, ig_action *step, int port_count) {
  const ig_bytecode_entry *entry = in->entry;
  int action = step->action = read_index(in, IG_ACTIONS), is_call = action == IG_CALL_ROUTINE;
  step->subject = read_index(in, is_call ? entry->routine_count : entry->formula_count);
  step->amount = read_value(in);
  step->target = read_index(in, action == IG_DEFINE ? in->need_count : entry->action_count + 1);
  if (action == IG_DEFINE) resolve_need(in, step->target, 1);
  step->origin = read_text(in);
  for (int schemas = read_index(in, INT_MAX); schemas > 0 && !in->status; schemas--) read_text(in);
  int count;
  EACH(place, step->places, count) {
    place->source = read_index(in, IG_FIRST_PORT + port_count);
    place->start = read_value(in);
  }
  if (in->status) return;
  require(in, count == (is_call             ? entry->routines[step->subject].parameter_count
                        : action == IG_COPY ? 2
                                            : action == IG_JUMP_UNLESS || action == IG_DEFINE));
  int subject = entry->formulas[is_call ? step->amount : step->subject].operation;
  if (action == IG_REWIND || action == IG_COUNT) require(in, subject == IG_COUNTER);
  if (action == IG_DEFINE) require(in, subject == IG_DATA_SIZE);
  in->has_data_sizes |= action >= IG_DEFINE;
}

IG_COLD static void read_entry(reader *in, ig_entry *entry) {
  ig_bytecode_entry *bytecode = in->entry = allocate(in, sizeof *bytecode);
  if (!bytecode) return;
  *entry = (ig_entry){.name = read_text(in), .run = ig_execute, .bytecode = bytecode};
  read_formulas(in);
  if (IG_DATA_SIZES) entry->data_sizes = find_data_sizes(in);
  in->size_count = bytecode->formula_count;
  in->step_count = in->max_operands = 0;
  read_signature(in, entry);
  bytecode->arena = read_fixed_value(in);
  EACH(routine, bytecode->routines, bytecode->routine_count) read_routine(in, routine);
  EACH(step, bytecode->actions, bytecode->action_count)
    read_action(in, step, entry->input_count + entry->output_count);
  entry->kernel_count = in->step_count;
  bytecode->parameters_at = in->size_count;
  bytecode->operands_at = in->size_count + in->max_operands;
  bytecode->defined_at = bytecode->operands_at + in->max_operands;
  int size_count = bytecode->defined_at + entry->output_count;
  if (in->owner->program.size_count < size_count) in->owner->program.size_count = size_count;
}

IG_COLD static void read_plan(reader *in, ig_program *program) {
  in->text_bytes = read_between(in, 0, IG_MOST_PLAN_BYTES);
  require(in, in->text_bytes <= in->end - in->at);
  char *copy = allocate(in, in->text_bytes + IG_MAX_SITES + 1);
  if (!copy) return;
  in->strings = memcpy(copy, in->at, in->text_bytes);
  in->at += in->text_bytes;

  EACH(wanted, in->needs, in->need_count) {
    require(in, in->need_count <= MAX_NEEDS);
    const char *name = read_text(in);
    wanted->options = read_text(in);
    wanted->index = ig_kernel_table_size - 1;
    while (wanted->index >= 0 && strcmp(in->table[wanted->index].name, name)) wanted->index--;
  }
  const ig_class **classes;
  EACH(kind, classes, program->object_count) {
    int number = resolve_need(in, read_index(in, in->need_count), 1);
    if (number >= 0 && require(in, in->table[number].kind == IG_CLASS))
      *kind = in->table[number].objects;
  }
  program->classes = classes;
  int64_t handles = (int64_t)program->object_count * INGOT_ALIGNMENT;
  program->state_bytes = read_between(in, handles, INT64_MAX);
  program->generator = read_between(in, -1, INT64_MAX);
  int64_t last_word = program->state_bytes - handles - (int64_t)sizeof(uint64_t);
  require(in, program->state_bytes % INGOT_ALIGNMENT == 0 &&
                  (program->generator < 0 || program->generator <= last_word));
  ig_entry *entries;
  EACH(entry, entries, program->entry_count) read_entry(in, entry);
  program->entries = entries;
  require(in, in->at == in->end && program->entry_count > 0);
  require(in, IG_DATA_SIZES || !in->has_data_sizes || in->missing != MISSING_NONE);
}

IG_COLD ingot_status ig_open_program(int variant, ig_section hash, ig_section plan,
                                     size_t weight_bytes, const char *name,
                                     const ig_program **result, ingot_error *error) {
  (void)hash;
  if (!plan.start) return ig_damaged(name, "a section is missing", error);
  const unsigned char *start = (const unsigned char *)plan.start;
  reader in = {.at = start, .end = start + plan.bytes, .owner = calloc(1, sizeof(owner))};
  if (!in.owner) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  in.table = (const ig_table_entry *[]){IG_IN_EACH_VARIANT(, kernel_table)}[variant];
  ig_program *program = &in.owner->program;
  program->weight_bytes = weight_bytes;
  if (plan.bytes <= IG_MOST_PLAN_BYTES) read_plan(&in, program);

  ingot_status status = INGOT_OK;
  if (in.status == INGOT_ERROR_MEMORY)
    status = ig_report(error, in.status, "out of memory");
  else if (in.status)
    status = ig_damaged(name, "its plan is not well formed", error);
  else if (plan.bytes > IG_MOST_PLAN_BYTES || program->state_bytes > IG_MOST_STATE_BYTES ||
           program->entry_count > MAX_ENTRIES)
    status = ig_report(error, INGOT_ERROR_FILE,
                       "%s exceeds this runtime's limit on its plan, state or entry points", name);
  else if (in.missing != MISSING_NONE)
    status = ig_report(error, INGOT_ERROR_FILE,
                       "%.80s needs what this runtime lacks; give `ingot runtime`%s%s or the model",
                       name, in.advice,
                       in.missing == MISSING_MORE ? " what `ingot inspect` lists," : "");
  if (status) ig_close_program(program);
  *result = program;
  return status;
}

IG_COLD void ig_close_program(const ig_program *program) {
  owner *whole = (owner *)program;
  for (block *next, *each = whole->latest; each; each = next) {
    next = each->previous;
    free(each);
  }
  free(whole);
}

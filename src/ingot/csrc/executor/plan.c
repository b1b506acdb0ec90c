/* Reads a plan from a file. Whatever it accepts names only things that exist; what depends on the
   sizes is left for executor.c to check. */
#include "plan.h"

typedef const ig_offer table[];
extern table IG_IN_EACH_VARIANT(, offers);

enum { MOST_ENTRIES = 4096, MOST_NEEDS = 1 << 16 };

typedef union block {
  union block *previous;
  max_align_t alignment;
} block;

typedef struct {
  ig_program program; /* First, so that a program leads to its memory. */
  block *latest;
} owner;

typedef struct {
  const char *options; /* NULL once they are noted. */
  int offer; /* -1 if the runtime lacks it. */
} need;

/* After a failure every number reads as 0 and every list as empty, so nothing more is followed. */
typedef struct {
  const unsigned char *at, *end;
  ingot_status status;
  owner *owner;
  const ig_offer *offers;
  const char *text;
  int text_bytes, need_count;
  need *needs;
  ig_packed_entry *entry;
  int size_count, step_count, most_operands; /* Of that entry, so far. */
  enum { LACKS_NOTHING, LACKS_LISTED, LACKS_MORE } lacking;
  char lacks[320]; /* The options that would add it, as many as fit. */
} reader;

IG_COLD static int require(reader *in, int condition) {
  if (!condition && !in->status) in->status = INGOT_ERROR_FILE;
  return !in->status;
}

IG_COLD static int64_t any_number(reader *in) {
  uint64_t bits = 0;
  for (int shift = 0; require(in, in->at < in->end && shift < 64); shift += 7) {
    bits |= (uint64_t)(*in->at & 127) << shift;
    if (*in->at++ < 128) return (int64_t)(bits >> 1 ^ -(bits & 1));
  }
  return 0;
}

IG_COLD static int64_t between(reader *in, int64_t least, int64_t most) {
  int64_t number = any_number(in);
  return require(in, least <= number && number <= most) ? number : 0;
}

IG_COLD static int below(reader *in, int count) { return between(in, 0, count - 1); }

IG_COLD static int value(reader *in) { return below(in, in->entry->formula_count); }

IG_COLD static int varies(const reader *in, int value) {
  return !in->status && in->entry->formulas[value].varies;
}

IG_COLD static int fixed_value(reader *in) {
  int found = value(in);
  require(in, !varies(in, found));
  return found;
}

IG_COLD static const char *text(reader *in) {
  int offset = below(in, in->text_bytes);
  return in->status ? "" : in->text + offset;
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
IG_COLD static void *list(reader *in, int *count, size_t item_bytes) {
  *count = between(in, 0, in->end - in->at);
  require(in, *count <= INT_MAX / (int)item_bytes);
  void *items = allocate(in, *count * item_bytes);
  if (!items) *count = 0;
  return items;
}

#define EACH(item, items, count)                                                          \
  for (__typeof__(items) item = (items) = list(in, &(count), sizeof *(items));            \
       !in->status && item < (items) + (count); item++)

/* Gives the number of the offer. If there is none, it notes the options that would add it. */
IG_COLD static int offered(reader *in, int number, int is_wanted) {
  if (in->status) return -1;
  need *wanted = &in->needs[number];
  if (wanted->offer >= 0 || !is_wanted || !wanted->options) return wanted->offer;
  char item[sizeof in->lacks];
  snprintf(item, sizeof item, " %.300s,", wanted->options);
  wanted->options = NULL;
  if (in->lacking == LACKS_NOTHING) in->lacking = LACKS_LISTED;
  if (strstr(in->lacks, item)) return -1;
  if (strlen(in->lacks) + strlen(item) < sizeof in->lacks) strcat(in->lacks, item);
  else in->lacking = LACKS_MORE;
  return -1;
}

IG_COLD static void read_formulas(reader *in) {
  ig_packed_entry *entry = in->entry;
  EACH(formula, entry->formulas, entry->formula_count) {
    int earlier = formula - entry->formulas, operation = below(in, IG_OPERATIONS);
    formula->operation = operation;
    formula->left = operation < IG_ADD ? any_number(in) : below(in, earlier);
    formula->right = below(in, operation < IG_ADD ? 1 : earlier);
    formula->varies = operation < IG_ADD ? operation == IG_COUNTER
                                         : varies(in, formula->left) || varies(in, formula->right);
  }
  entry->varying = allocate(in, entry->formula_count * sizeof(int));
  for (int i = 0; i < entry->formula_count; i++)
    if (varies(in, i)) entry->varying[entry->varying_count++] = i;
}

IG_COLD static void read_signature(reader *in, ig_entry *entry) {
  ig_packed_entry *packed = in->entry;
  ig_port *ports;
  int port_count, dim_count = 0;
  EACH(port, ports, port_count) {
    port->name = text(in);
    port->dtype = below(in, IG_FLOAT64 + 1);
    port->mutated = below(in, 2);
    dim_count += port->rank = below(in, INGOT_MAX_RANK + 1);
  }
  entry->ports = ports;
  entry->input_count = below(in, port_count + 1);
  entry->output_count = port_count - entry->input_count;
  EACH(dim, packed->dims, packed->dim_count) *dim = fixed_value(in);
  require(in, packed->dim_count == dim_count);

  ig_symbol *symbols;
  EACH(symbol, symbols, entry->symbol_count) {
    symbol->name = text(in);
    symbol->slot = fixed_value(in);
    symbol->input = below(in, entry->input_count);
    symbol->axis = below(in, in->status ? 0 : ports[symbol->input].rank);
    symbol->scale = between(in, 1, IG_LARGEST);
    symbol->offset = between(in, -IG_LARGEST, IG_LARGEST);
    symbol->min = between(in, 0, IG_LARGEST);
    symbol->max = between(in, symbol->min, INT64_MAX);
  }
  entry->symbols = symbols;
  EACH(condition, packed->conditions, packed->condition_count) {
    condition->margin = fixed_value(in);
    condition->text = text(in);
  }
}

IG_COLD static void read_instruction(reader *in, ig_instruction *instruction, int parameter_count,
                                     int is_wanted) {
  int number = offered(in, below(in, in->need_count), is_wanted);
  const ig_offer *offer = instruction->offer = number < 0 ? NULL : &in->offers[number];
  require(in, !offer || offer->kind == IG_KERNEL);
  instruction->site = below(in, IG_MOST_SITES);
  int counters = offer ? offer->counters : INT_MAX;
  EACH(size, instruction->sizes, instruction->size_count) {
    *size = between(in, -in->need_count, in->entry->formula_count - 1);
    int is_counter = instruction->sizes + instruction->size_count - size <= counters;
    /* Work is divided by the other sizes, once for all the rounds of a loop. */
    if (*size >= 0) require(in, is_counter || !varies(in, *size));
    else if ((*size = -1 - offered(in, -1 - *size, is_wanted)) == 0) *size = -1; /* No value. */
  }
  EACH(operand, instruction->operands, instruction->operand_count) {
    operand->source = below(in, IG_FIRST_PARAMETER + parameter_count);
    instruction->varies |= varies(in, operand->start = value(in));
  }
  require(in, !offer || !counters || !instruction->varies);
  instruction->varies |= counters > 0;
}

IG_COLD static void read_routine(reader *in, ig_routine *routine) {
  EACH(parameter, routine->parameters, routine->parameter_count) {
    parameter->dtype = below(in, IG_FLOAT64 + 1);
    parameter->is_written = below(in, 2);
    parameter->bytes = fixed_value(in);
  }
  ig_instruction *compiled = allocate(in, sizeof *compiled);
  if (!compiled) return;
  read_instruction(in, compiled, routine->parameter_count, 0);
  routine->temporary = fixed_value(in);
  EACH(instruction, routine->instructions, routine->instruction_count)
    read_instruction(in, instruction, routine->parameter_count, !compiled->offer);
  if (compiled->offer)
    routine->instructions = compiled, routine->instruction_count = 1, routine->temporary = -1;

  routine->fillers_at = in->size_count;
  in->size_count += routine->parameter_count;
  if (in->most_operands < routine->parameter_count) in->most_operands = routine->parameter_count;
  for (int i = 0; i < routine->instruction_count; i++) {
    ig_instruction *instruction = &routine->instructions[i];
    instruction->step = in->step_count++;
    instruction->first_size = in->size_count;
    in->size_count += instruction->size_count;
    if (in->most_operands < instruction->operand_count)
      in->most_operands = instruction->operand_count;
  }
}

IG_COLD static void read_action(reader *in, ig_action *step, int port_count) {
  const ig_packed_entry *entry = in->entry;
  int action = step->action = below(in, IG_ACTIONS), is_call = action == IG_CALL_ROUTINE;
  step->subject = below(in, is_call ? entry->routine_count : entry->formula_count);
  step->amount = value(in);
  step->target = below(in, entry->action_count + 1);
  step->origin = text(in);
  for (int schemas = below(in, INT_MAX); schemas > 0 && !in->status; schemas--) text(in);
  int count;
  EACH(place, step->places, count) {
    place->source = below(in, IG_FIRST_PORT + port_count);
    place->start = value(in);
  }
  if (in->status) return;
  require(in, count == (is_call             ? entry->routines[step->subject].parameter_count
                        : action == IG_COPY ? 2
                                            : action == IG_JUMP_UNLESS));
  require(in, action < IG_REWIND || entry->formulas[step->subject].operation == IG_COUNTER);
}

IG_COLD static void read_entry(reader *in, ig_entry *entry) {
  ig_packed_entry *packed = in->entry = allocate(in, sizeof *packed);
  if (!packed) return;
  *entry = (ig_entry){.name = text(in), .run = ig_execute, .packed = packed};
  read_formulas(in);
  in->size_count = packed->formula_count;
  in->step_count = in->most_operands = 0;
  read_signature(in, entry);
  packed->arena = fixed_value(in);
  EACH(routine, packed->routines, packed->routine_count) read_routine(in, routine);
  EACH(step, packed->actions, packed->action_count)
    read_action(in, step, entry->input_count + entry->output_count);
  entry->kernel_count = in->step_count;
  packed->parameters_at = in->size_count;
  packed->operands_at = in->size_count + in->most_operands;
  packed->defined_at = packed->operands_at + in->most_operands;
  int size_count = packed->defined_at + entry->output_count;
  if (in->owner->program.size_count < size_count) in->owner->program.size_count = size_count;
}

IG_COLD static void read_plan(reader *in, ig_program *program) {
  in->text_bytes = between(in, 0, IG_MOST_PLAN_BYTES);
  require(in, in->text_bytes <= in->end - in->at);
  char *copy = allocate(in, in->text_bytes + IG_MOST_SITES + 1);
  if (!copy) return;
  in->text = memcpy(copy, in->at, in->text_bytes);
  in->at += in->text_bytes;

  EACH(wanted, in->needs, in->need_count) {
    require(in, in->need_count <= MOST_NEEDS);
    const char *name = text(in);
    wanted->options = text(in);
    wanted->offer = ig_offer_count - 1;
    while (wanted->offer >= 0 && strcmp(in->offers[wanted->offer].name, name)) wanted->offer--;
  }
  const ig_class **classes;
  EACH(kind, classes, program->object_count) {
    int number = offered(in, below(in, in->need_count), 1);
    if (number >= 0 && require(in, in->offers[number].kind == IG_CLASS))
      *kind = in->offers[number].objects;
  }
  program->classes = classes;
  int64_t handles = (int64_t)program->object_count * INGOT_ALIGNMENT;
  program->state_bytes = between(in, handles, INT64_MAX);
  program->generator = between(in, -1, INT64_MAX);
  int64_t last_word = program->state_bytes - handles - (int64_t)sizeof(uint64_t);
  require(in, program->state_bytes % INGOT_ALIGNMENT == 0 &&
                  (program->generator < 0 || program->generator <= last_word));
  ig_entry *entries;
  EACH(entry, entries, program->entry_count) read_entry(in, entry);
  program->entries = entries;
  require(in, in->at == in->end && program->entry_count > 0);
}

IG_COLD ingot_status ig_open_program(int variant, ig_section hash, ig_section plan,
                                     size_t weight_bytes, const char *name,
                                     const ig_program **result, ingot_error *error) {
  (void)hash;
  if (!plan.start) return ig_damaged(name, "a section is missing", error);
  const unsigned char *start = (const unsigned char *)plan.start;
  reader in = {.at = start, .end = start + plan.bytes, .owner = calloc(1, sizeof(owner))};
  if (!in.owner) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  in.offers = (const ig_offer *[]){IG_IN_EACH_VARIANT(, offers)}[variant];
  ig_program *program = &in.owner->program;
  program->weight_bytes = weight_bytes;
  if (plan.bytes <= IG_MOST_PLAN_BYTES) read_plan(&in, program);

  ingot_status status = INGOT_OK;
  if (in.status == INGOT_ERROR_MEMORY)
    status = ig_report(error, in.status, "out of memory");
  else if (in.status)
    status = ig_damaged(name, "its plan is not well formed", error);
  else if (plan.bytes > IG_MOST_PLAN_BYTES || program->state_bytes > IG_MOST_STATE_BYTES ||
           program->entry_count > MOST_ENTRIES)
    status = ig_report(error, INGOT_ERROR_FILE,
                       "%s exceeds this runtime's limit on its plan, state or entry points", name);
  else if (in.lacking != LACKS_NOTHING)
    status = ig_report(error, INGOT_ERROR_FILE,
                       "%.80s needs what this runtime lacks; give `ingot runtime`%s%s or the model",
                       name, in.lacks,
                       in.lacking == LACKS_MORE ? " what `ingot inspect` lists," : "");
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

/* The interpreter of a plan's bytecode, which it does not trust. Before a kernel starts, its
   operands are checked to lie within its routine's parameters, and the parameters within the memory
   of the model, the session or the caller.

   An output arrives uninitialized, and a plan need not write it. Zeroing every output would slow
   memory-bound models, so a run zeroes only what it cannot prove is written before it is read. */
#include "plan.h"

#include "scalar.h"

struct ig_checker {
  const ig_program *program;
  const ig_bytecode_entry *entry;
  const ig_routine *routine;
  int64_t *values;
  const ig_place *next, *end;
  int is_launch, step;
};

/* A parameter's filler is the instruction that first accesses it, if that one writes all of it. */
enum { UNTOUCHED = -1, NO_FILLER = -2 };

static const char unsafe_plan[] = "its plan reaches outside a buffer, or misuses a kernel";

/* Evaluates one formula, and returns 0 on overflow. Symbols of all kinds are set elsewhere. */
static int evaluate(const ig_formula *formula, const int64_t *values, int64_t *result) {
  if (formula->operation == IG_CONSTANT) *result = formula->left;
  if (formula->operation < IG_ADD || formula->operation >= IG_LIMIT) return 1;
  int64_t left = values[formula->left], right = values[formula->right];
  double factor;
  switch (formula->operation) {
  case IG_ADD: return !__builtin_add_overflow(left, right, result);
  case IG_MULTIPLY: return !__builtin_mul_overflow(left, right, result);
  case IG_DIVIDE: *result = ig_floor_div(left, ig_larger(right, 1)); return 1;
  case IG_MINIMUM: *result = ig_smaller(left, right); return 1;
  case IG_MAXIMUM: *result = ig_larger(left, right); return 1;
  }
  memcpy(&factor, &right, sizeof factor);
  return (*result = ig_scale_size(left, factor)) != INT64_MIN;
}

IG_COLD static int evaluate_all(const ig_bytecode_entry *entry, int64_t *values) {
  for (int i = 0; i < entry->formula_count; i++)
    if (!evaluate(&entry->formulas[i], values, &values[i])) return 0;
  return 1;
}

/* Evaluates again what depends on a counter or on a size from data. */
static int evaluate_varying(const ig_bytecode_entry *entry, int64_t *values) {
  for (const int *each = entry->varying; each < entry->varying + entry->varying_count; each++)
    if (!evaluate(&entry->formulas[*each], values, &values[*each])) return 0;
  return 1;
}

IG_COLD const char *ig_violated(ig_binding *binding) {
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  if (!evaluate_all(entry, binding->sizes)) return NULL;
  for (int i = 0; i < entry->condition_count; i++)
    if (binding->sizes[entry->conditions[i].margin] < 0) return entry->conditions[i].text;
  return NULL;
}

static int64_t aligned(int64_t bytes) { return (bytes + INGOT_ALIGNMENT - 1) & -INGOT_ALIGNMENT; }

/* The routines' temporary tensors lie above the plan's own arena. */
IG_COLD int64_t ig_measure(ig_binding *binding) {
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  const int64_t *values = binding->sizes;
  if (!evaluate_all(entry, binding->sizes)) return INT64_MAX;
  for (int i = 0; i < entry->dim_count; i++) binding->dims[i] = values[entry->dims[i]];
  int64_t arena = ig_larger(values[entry->arena], 0), temporary = 0;
  for (const ig_routine *each = entry->routines; each < entry->routines + entry->routine_count;
       each++)
    if (each->temporary >= 0) temporary = ig_larger(temporary, values[each->temporary]);
  return ig_larger(arena, temporary) > IG_MAX_BYTES ? INT64_MAX : aligned(arena) + temporary;
}

int64_t ig_points(int rank, const int64_t *extents) {
  int64_t points = 1, is_empty = 0;
  for (int axis = 0; axis < rank; axis++) {
    is_empty |= !extents[axis];
    if ((uint64_t)extents[axis] > IG_MAX_EXTENT ||
        __builtin_mul_overflow(points, ig_larger(extents[axis], 1), &points) ||
        points > IG_MOST_POINTS)
      return -1;
  }
  return is_empty ? 0 : points;
}

static int in_range(int64_t number) { return -IG_MAX_EXTENT <= number && number <= IG_MAX_EXTENT; }

/* Whether the axes, in some order, cover `points` contiguous elements. */
IG_COLD static int is_dense(int rank, const int64_t *extents, const int64_t *strides,
                            int64_t points) {
  for (int64_t walked = 1; walked < points;) {
    int axis = 0;
    while (axis < rank && (strides[axis] != walked || extents[axis] < 2)) axis++;
    if (axis == rank) return 0;
    walked *= extents[axis];
  }
  return 1;
}

int ig_touch(ig_checker *checker, int64_t dtype, int access, int rank, const int64_t *extents,
             const int64_t *strides) {
  int64_t points = ig_points(rank, extents), lowest = 0, highest = 0, reach, bytes;
  if (checker->next == checker->end || (uint64_t)dtype > IG_FLOAT64 || points < 0) return 0;
  for (int axis = 0; axis < rank; axis++) {
    if (!in_range(strides[axis]) ||
        __builtin_mul_overflow(strides[axis], extents[axis] - 1, &reach) || !in_range(reach))
      return 0;
    *(reach < 0 ? &lowest : &highest) += reach;
  }

  const ig_place *place = checker->next++;
  const ig_routine *routine = checker->routine;
  if (place->source >= IG_FIRST_PARAMETER) {
    int number = place->source - IG_FIRST_PARAMETER;
    const ig_parameter *parameter = &routine->parameters[number];
    if (parameter->dtype != dtype || (access != IG_READS && !parameter->is_written)) return 0;
    bytes = checker->values[parameter->bytes];
    /* A dense array of the parameter's size is in bounds only if it covers all of it. */
    int64_t *filler = &checker->values[routine->fillers_at + number];
    if (*filler == UNTOUCHED && access == IG_FILLS && points * ig_width(dtype) == bytes &&
        is_dense(rank, extents, strides, points))
      *filler = checker->step;
    else if (!checker->is_launch && (*filler == UNTOUCHED || *filler == checker->step))
      *filler = NO_FILLER;
  } else if (place->source == IG_TEMPORARY && routine->temporary >= 0) {
    bytes = checker->values[routine->temporary];
  } else if (place->source == IG_VALUES && access == IG_READS) {
    bytes = checker->entry->formula_count * (int64_t)sizeof *checker->values;
  } else {
    return 0;
  }
  if (!checker->is_launch && checker->entry->formulas[place->start].varies & IG_WITH_COUNTER)
    return 1;
  int64_t start = checker->values[place->start], width = ig_width(dtype);
  if (!in_range(start) || start & (width - 1)) return 0;
  return !points || (start + lowest * width >= 0 && start + (highest + 1) * width <= bytes);
}

int ig_touch_dense(ig_checker *checker, int64_t dtype, int access, int64_t elements) {
  return ig_touch(checker, dtype, access, 1, &elements, &(int64_t){1});
}

IG_COLD int ig_touch_object(ig_checker *checker, const ig_class *kind) {
  if (checker->next == checker->end) return 0;
  const ig_place *place = checker->next++;
  uint64_t number = checker->values[place->start];
  return place->source == IG_OBJECT && number < (uint64_t)checker->program->object_count &&
         checker->program->classes[number] == kind;
}

int ig_is_launch(const ig_checker *checker) { return checker->is_launch; }

/* Evaluates the instruction's sizes, and runs its kernel's check on them. */
static int is_safe(const ig_session *session, const ig_binding *binding, const ig_routine *routine,
                   const ig_instruction *instruction, int is_launch) {
  int64_t *values = binding->sizes, *sizes = values + instruction->first_size;
  for (int i = 0; i < instruction->size_count; i++) {
    int size = instruction->sizes[i];
    sizes[i] = size < 0 ? -1 - size : values[size];
  }
  ig_checker checker = {session->model->program, binding->entry->bytecode, routine, values,
                        instruction->operands, instruction->operands + instruction->operand_count,
                        is_launch, instruction->step};
  return instruction->entry->check(sizes, instruction->size_count, &checker) &&
         (is_launch || checker.next == checker.end);
}

/* Checks a routine for the present sizes, and divides its work. Returns 0 if it is not safe. */
static int prepare_routine(const ig_session *session, ig_binding *binding,
                           const ig_routine *routine) {
  for (int i = 0; i < routine->parameter_count; i++)
    binding->sizes[routine->fillers_at + i] = UNTOUCHED;
  for (int i = 0; i < routine->instruction_count; i++) {
    const ig_instruction *instruction = &routine->instructions[i];
    if (!is_safe(session, binding, routine, instruction, 0)) return 0;
    ig_divide(&binding->steps[instruction->step], instruction->entry->kernel,
              binding->sizes + instruction->first_size, session->cpu);
  }
  return 1;
}

/* Sizes the scratch of the routines with sizes from data. Made-up sizes may not suit a routine. */
IG_COLD static void sample_scratch(const ig_session *session, ig_binding *binding, int halvings) {
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  int64_t *values = binding->sizes;
  for (int i = 0; i < entry->formula_count; i++)
    if (entry->formulas[i].operation == IG_DATA_SIZE)
      values[i] = ig_larger(values[entry->formulas[i].left], 0) >> halvings;
  if (!evaluate_varying(entry, values)) return;
  for (const ig_routine *each = entry->routines; each < entry->routines + entry->routine_count;
       each++) {
    if (!each->has_data_sizes || !prepare_routine(session, binding, each)) continue;
    for (int i = 0; IG_DATA_SIZES && i < each->instruction_count; i++)
      ig_note_scratch(session, binding, &binding->steps[each->instructions[i].step]);
  }
}

IG_COLD ingot_status ig_prepare(ig_session *session, ig_binding *binding, ingot_error *error) {
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  int64_t scratch = 0;
  for (int i = 0; i < entry->dim_count; i++)
    if (binding->dims[i] < 0) return ig_damaged("the model's file", unsafe_plan, error);
  if (IG_DATA_SIZES_OF(binding->entry)) {
    for (int halvings = IG_HALVINGS_SAMPLED; halvings >= 0; halvings--)
      sample_scratch(session, binding, halvings);
    scratch = binding->shared_scratch_bytes;
  }
  for (const ig_routine *routine = entry->routines;
       routine < entry->routines + entry->routine_count; routine++) {
    if (!routine->has_data_sizes && !prepare_routine(session, binding, routine))
      return ig_damaged("the model's file", unsafe_plan, error);
    for (int i = 0; i < routine->instruction_count; i++) {
      ig_step *step = &binding->steps[routine->instructions[i].step];
      if (routine->has_data_sizes) *step = (ig_step){0};
      step->scratch_start = binding->arena_bytes;
      scratch = ig_larger(scratch, ig_smaller(step->work.scratch, IG_MAX_BYTES) * step->threads);
    }
  }
  if ((int64_t)binding->arena_bytes + scratch <= IG_MOST_WORKSPACE_BYTES) return INGOT_OK;
  return ig_report(error, INGOT_ERROR_MEMORY,
                   "these inputs need a workspace of %lld bytes, above this runtime's limit of "
                   "%lld (IG_MOST_WORKSPACE_BYTES)", (long long)binding->arena_bytes + scratch,
                   (long long)IG_MOST_WORKSPACE_BYTES);
}

IG_COLD static int stop_damaged(ig_run *run) {
  ig_damaged("the model's file", unsafe_plan, &run->failure);
  return ig_stop(run, INGOT_ERROR_FILE, run->failure.message);
}

/* Zeroes an output's uninitialized bytes before `start`. The caller then writes up to `end`. */
static void initialize_output(const ig_binding *binding, int output, int64_t start, int64_t end) {
  const ig_entry *entry = binding->entry;
  int64_t *defined = &binding->sizes[entry->bytecode->defined_at + output];
  if (*defined < start)
    memset((char *)binding->ports[entry->input_count + output] + *defined, 0, start - *defined);
  *defined = ig_larger(*defined, end);
}

/* Returns the address of a step's buffer, or 0 if the access is not allowed. A dtype of -1 matches
   any. Locate the buffers that a step fills last, since its other buffers may overlap them. */
static uintptr_t locate(const ig_session *session, const ig_place *place, int dtype, int access,
                        int64_t bytes) {
  const ig_binding *binding = session->binding;
  const ig_entry *entry = binding->entry;
  const ig_program *program = session->model->program;
  int64_t start = binding->sizes[place->start], capacity;
  const void *base;
  int port = place->source - IG_FIRST_PORT, is_writable = 1;
  if (port >= 0) {
    if (dtype >= 0 && dtype != (int)entry->ports[port].dtype) return 0;
    base = binding->ports[port], capacity = binding->port_bytes[port];
    is_writable = port >= entry->input_count || entry->ports[port].mutated;
  } else if (place->source == IG_WEIGHTS) {
    base = session->run.weights, capacity = program->weight_bytes, is_writable = 0;
  } else if (place->source == IG_STATE) {
    base = session->run.state, capacity = ig_buffer_bytes(program);
  } else {
    base = session->run.arena, capacity = binding->sizes[entry->bytecode->arena];
  }
  if ((access != IG_READS && !is_writable) || start < 0 || start > capacity || bytes < 0 ||
      bytes > capacity - start || (dtype >= 0 && start & (ig_width(dtype) - 1)))
    return 0;
  if (port >= entry->input_count)
    initialize_output(binding, port - entry->input_count, start + (access == IG_FILLS ? 0 : bytes),
                      start + bytes);
  /* An empty tensor may have no address, and kernels add offsets even to those. */
  return bytes ? (uintptr_t)base + start : (uintptr_t)session;
}

static int call_routine(ig_session *session, const ig_action *step) {
  ig_binding *binding = session->binding;
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  const ig_routine *routine = &entry->routines[step->subject];
  int64_t *values = binding->sizes;
  uintptr_t *parameters = (uintptr_t *)(values + entry->parameters_at);
  void **operands = (void **)(values + entry->operands_at);
  int has_data_sizes = IG_DATA_SIZES && routine->has_data_sizes;
  if (has_data_sizes && !prepare_routine(session, binding, routine))
    return stop_damaged(&session->run);
  for (int fills = 0; fills <= 1; fills++)
    for (int i = 0; i < routine->parameter_count; i++) {
      if ((values[routine->fillers_at + i] >= 0) != fills) continue;
      const ig_parameter *parameter = &routine->parameters[i];
      parameters[i] = locate(session, &step->places[i], parameter->dtype,
                             fills ? IG_FILLS : parameter->is_written, values[parameter->bytes]);
      if (!parameters[i]) return stop_damaged(&session->run);
    }
  for (int i = 0; i < routine->instruction_count; i++) {
    const ig_instruction *instruction = &routine->instructions[i];
    if (instruction->varies && !is_safe(session, binding, routine, instruction, 1))
      return stop_damaged(&session->run);
    for (int j = 0; j < instruction->operand_count; j++) {
      int source = instruction->operands[j].source;
      uintptr_t start = values[instruction->operands[j].start];
      if (source >= IG_FIRST_PARAMETER) start += parameters[source - IG_FIRST_PARAMETER];
      else if (source == IG_VALUES) start += (uintptr_t)values;
      else if (source == IG_OBJECT)
        start = (uintptr_t)session->run.state + ig_buffer_bytes(session->model->program) +
                start * INGOT_ALIGNMENT;
      else if (!session->run.arena) start += (uintptr_t)session;
      else start += (uintptr_t)session->run.arena + aligned(ig_larger(values[entry->arena], 0));
      operands[j] = (void *)start;
    }
    ig_step *divided = &binding->steps[instruction->step];
    if (IG_DATA_SIZES && has_data_sizes && ig_place_scratch(session, divided)) return 1;
    session->run.sizes = values + instruction->first_size;
    if (!ig_launch(&session->run, instruction->step, operands, step->origin)) continue;
    if (session->fault_origin == step->origin)
      for (int site = instruction->site; site > 0;) site -= !*session->fault_origin++;
    return 1;
  }
  return 0;
}

/* Reads a size from data. A formula's `left` is its capacity, and its `right` may be its limit. */
static int define(ig_session *session, const ig_action *step) {
  ig_run *run = &session->run;
  const ig_bytecode_entry *entry = session->binding->entry->bytecode;
  const ig_formula *formula = &entry->formulas[step->subject];
  int64_t *values = session->binding->sizes;
  int limit = entry->data_sizes.limit_count - 1;
  while (limit >= 0 && entry->data_sizes.limits[limit].slot != formula->right) limit--;
  uintptr_t source = locate(session, step->places, IG_INT64, IG_READS, sizeof *values);
  if (!source) return stop_damaged(run);
  if (IG_DATA_SIZES && ig_define(run, step->subject, (const void *)source, values[step->amount],
                                 limit, step->origin))
    return 1;
  return evaluate_varying(entry, values) ? 0 : stop_damaged(run);
}

void ig_measure_results(ig_binding *binding) { (void)binding; /* ig_execute has done it. */ }

/* Finds the outputs' true shapes, and zeroes what the plan has not written of them. */
static int finish_outputs(ig_binding *binding) {
  const ig_entry *entry = binding->entry;
  const ig_bytecode_entry *bytecode = entry->bytecode;
  int has_true_shapes = IG_DATA_SIZES_OF(entry) && bytecode->data_sizes.shapes_outputs;
  for (int port = 0, dim = 0; port < entry->input_count + entry->output_count; port++) {
    int64_t bytes =
        has_true_shapes ? ig_width(entry->ports[port].dtype) : binding->port_bytes[port];
    for (int axis = 0; has_true_shapes && axis < entry->ports[port].rank; axis++, dim++) {
      int64_t size = binding->sizes[bytecode->dims[bytecode->dim_count + dim]];
      if (size < 0 || size > binding->dims[dim]) return 0;
      bytes *= binding->true_dims[dim] = size;
    }
    if (port >= entry->input_count)
      initialize_output(binding, port - entry->input_count, bytes, bytes);
  }
  return 1;
}

int ig_execute(ig_run *run) {
  ig_session *session = (ig_session *)run;
  const ig_binding *binding = session->binding;
  const ig_bytecode_entry *entry = binding->entry->bytecode;
  int64_t *values = binding->sizes, iterations = 0;
  for (int i = 0; i < binding->entry->output_count; i++) values[entry->defined_at + i] = 0;
  if (session->cleared_bytes < binding->workspace_bytes) {
    memset(run->arena + session->cleared_bytes, 0,
           binding->workspace_bytes - session->cleared_bytes);
    session->cleared_bytes = binding->workspace_bytes;
  }
  for (int next = 0; next < entry->action_count;) {
    const ig_action *step = &entry->actions[next++];
    int64_t amount = values[step->amount];
    int jumps = step->action == IG_JUMP;
    if (step->action == IG_CALL_ROUTINE) {
      if (call_routine(session, step)) return 1;
    } else if (step->action == IG_COPY) {
      uintptr_t from = locate(session, &step->places[0], -1, IG_READS, amount);
      uintptr_t to = locate(session, &step->places[1], -1, IG_FILLS, amount);
      if (!from || !to) return stop_damaged(run);
      memmove((void *)to, (const void *)from, amount);
    } else if (step->action == IG_JUMP_UNLESS) {
      uintptr_t truth = locate(session, step->places, IG_BOOL, IG_READS, 1);
      if (!truth) return stop_damaged(run);
      jumps = !*(const uint8_t *)truth;
    } else if (step->action == IG_REWIND) {
      values[step->subject] = -1;
    } else if (step->action == IG_COUNT && !(jumps = ++values[step->subject] >= amount)) {
      if (!evaluate_varying(entry, values)) return stop_damaged(run);
    } else if (IG_DATA_SIZES && step->action == IG_DEFINE) {
      if (define(session, step)) return 1;
    } else if (IG_DATA_SIZES && step->action == IG_REQUIRE && amount < 0) {
      return ig_unmet(run, step->origin);
    }
    if (!jumps) continue;
    if (step->target < next) {
      if (++iterations > IG_MOST_ITERATIONS)
        return ig_stop(run, INGOT_ERROR_RUN,
                       "the model's loops exceed this runtime's limit (IG_MOST_ITERATIONS)");
      if (ig_poll(run)) return 1;
    }
    next = step->target;
  }
  return finish_outputs(session->binding) ? 0 : stop_damaged(run);
}

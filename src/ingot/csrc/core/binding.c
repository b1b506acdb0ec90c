/* Checks a caller's tensors against an entry point, and binds its dynamic sizes to their shapes. */
#include "runtime.h"

static const char dtype_names[][9] = {"bool",    "uint8",    "int8",    "uint16", "int16",
                                      "uint32",  "int32",    "uint64",  "int64",  "float16",
                                      "bfloat16", "float32", "float64"};

static int port_count(const ig_entry *entry) { return entry->input_count + entry->output_count; }

static const char *role(const ig_entry *entry, int port) {
  return port < entry->input_count ? "input" : "output";
}

IG_COLD int ig_binding_init(ig_binding *binding, const ig_entry *entry, int size_count) {
  size_t ports = port_count(entry), dims = 0;
  for (size_t port = 0; port < ports; port++) dims += entry->ports[port].rank;
  const ig_data_sizes *data = IG_DATA_SIZES_OF(entry);
  size_t for_data = data ? dims + data->limit_count : 0;
  /* The spare byte keeps the block from being empty. */
  binding->steps = calloc(1, entry->kernel_count * sizeof(ig_step) +
                                 (size_count + dims + for_data + ports) * sizeof(int64_t) +
                                 ports * (sizeof(void *) + sizeof(int)) + 1);
  if (!binding->steps) return 0;
  binding->entry = entry;
  binding->sizes = (int64_t *)(binding->steps + entry->kernel_count);
  binding->dims = binding->sizes + size_count;
  if (data) binding->true_dims = binding->dims + dims, binding->limits = binding->true_dims + dims;
  binding->port_bytes = binding->dims + dims + for_data;
  binding->ports = (void **)(binding->port_bytes + ports);
  binding->by_address = (int *)(binding->ports + ports);
  for (size_t port = 0; port < ports; port++) binding->by_address[port] = port;
  return 1;
}

static inline int matches(const ingot_tensor *tensor, const ig_port *port, const int64_t *dims) {
  if (tensor->dtype != (int)port->dtype || tensor->rank != port->rank) return 0;
  for (int axis = 0; axis < port->rank; axis++)
    if (tensor->shape[axis] != dims[axis]) return 0;
  return 1;
}

typedef struct {
  char text[INGOT_MAX_RANK * sizeof "-9223372036854775808, "];
} shape_text;

IG_COLD static const char *format_shape(const int64_t *shape, int rank, shape_text *out) {
  char *end = out->text;
  *end = 0;
  for (int axis = 0; axis < rank; axis++)
    end += snprintf(end, out->text + sizeof out->text - end, "%s%lld", axis ? ", " : "",
                    (long long)shape[axis]);
  return out->text;
}

/* Reports how a tensor differs from its port. If `dims` is NULL, the shape is not checked. */
IG_COLD static ingot_status check_tensor(const ig_entry *entry, int index,
                                         const ingot_tensor *tensor, const int64_t *dims,
                                         ingot_error *error) {
  const ig_port *port = &entry->ports[index];
  if (tensor->dtype != (int)port->dtype) {
    int known = tensor->dtype >= 0 && tensor->dtype <= IG_FLOAT64;
    return ig_report(error, INGOT_ERROR_INPUT, "%s '%s' has dtype %s, expected %s",
                     role(entry, index), port->name, known ? dtype_names[tensor->dtype] : "unknown",
                     dtype_names[port->dtype]);
  }
  if (tensor->rank != port->rank)
    return ig_report(error, INGOT_ERROR_INPUT, "%s '%s' has rank %d, expected %d",
                     role(entry, index), port->name, (int)tensor->rank, port->rank);
  if (!dims || matches(tensor, port, dims)) return INGOT_OK;
  shape_text actual, expected;
  return ig_report(error, INGOT_ERROR_INPUT, "%s '%s' has shape [%s], expected [%s]",
                   role(entry, index), port->name, format_shape(tensor->shape, port->rank, &actual),
                   format_shape(dims, port->rank, &expected));
}

static int64_t symbol_value(const ig_symbol *symbol, const ingot_tensor *inputs) {
  return (inputs[symbol->input].shape[symbol->axis] - symbol->offset) / symbol->scale;
}

/* The length of a symbol's axis if the symbol is `size`, or INT64_MAX on overflow. */
IG_COLD static int64_t axis_length(const ig_symbol *symbol, int64_t size) {
  int64_t length;
  if (__builtin_mul_overflow(symbol->scale, size, &length) ||
      __builtin_add_overflow(length, symbol->offset, &length))
    return INT64_MAX;
  return length;
}

IG_COLD static ingot_status check_symbol(const ig_entry *entry, const ig_symbol *symbol,
                                         const ingot_tensor *inputs, ingot_error *error) {
  const char *input = entry->ports[symbol->input].name;
  long long length = inputs[symbol->input].shape[symbol->axis];
  int64_t size = length < 0 ? 0 : symbol_value(symbol, inputs);
  if (length < 0 || size < symbol->min || size > symbol->max) {
    long long least = axis_length(symbol, symbol->min), most = axis_length(symbol, symbol->max);
    if (most >= IG_MAX_BYTES && length < least)
      return ig_report(error, INGOT_ERROR_INPUT,
                       "input '%s' has size %lld on axis %d (%s), expected at least %lld", input,
                       length, symbol->axis, symbol->name, least);
    return ig_report(error, INGOT_ERROR_INPUT,
                     "input '%s' has size %lld on axis %d (%s), expected %lld to %lld", input,
                     length, symbol->axis, symbol->name, least, most);
  }
  if (axis_length(symbol, size) != length)
    return ig_report(error, INGOT_ERROR_INPUT,
                     "input '%s' has size %lld on axis %d, expected %lld * %s + %lld", input,
                     length, symbol->axis, (long long)symbol->scale, symbol->name,
                     (long long)symbol->offset);
  return INGOT_OK;
}

/* Sets each dynamic size from the inputs, but to at most `cap`. Returns whether any was capped. */
IG_COLD static int bind_sizes(ig_binding *binding, const ingot_tensor *inputs, int64_t cap) {
  int capped = 0;
  for (int i = 0; i < binding->entry->symbol_count; i++) {
    const ig_symbol *symbol = &binding->entry->symbols[i];
    int64_t size = symbol_value(symbol, inputs), limit = cap > symbol->min ? cap : symbol->min;
    capped |= size > limit;
    binding->sizes[symbol->slot] = size > limit ? limit : size;
  }
  if (IG_DATA_SIZES_OF(binding->entry)) capped |= ig_apply_limits(binding, cap);
  return capped;
}

/* Works out the shapes and the byte counts, and returns whether they are all within bounds. */
IG_COLD static int measure(ig_binding *binding) {
  const ig_entry *entry = binding->entry;
  int64_t arena = ig_measure(binding);
  const int64_t *dim = binding->dims;
  for (int port = 0; port < port_count(entry); port++) {
    int64_t bytes = ig_width(entry->ports[port].dtype);
    for (int axis = 0; axis < entry->ports[port].rank; axis++)
      if (__builtin_mul_overflow(bytes, *dim++, &bytes) || bytes > IG_MAX_BYTES) return 0;
    binding->port_bytes[port] = bytes;
  }
  binding->arena_bytes = arena;
  return arena <= IG_MAX_BYTES;
}

/* Generated formulas wrap around silently. So this approaches large sizes by doubling: a byte count
   then passes IG_MAX_BYTES at some step before it can overflow. */
IG_COLD static int measure_safely(ig_binding *binding, const ingot_tensor *inputs) {
  for (int64_t cap = 1024, capped = 1; capped; cap *= 2) {
    capped = bind_sizes(binding, inputs, cap);
    if (cap > IG_MAX_BYTES || !measure(binding)) return 0;
  }
  return 1;
}

enum { FIRST_LIMIT = 256 };

IG_COLD static int64_t bytes_at(ig_binding *binding, const ingot_tensor *inputs, int first_limit) {
  binding->first_limit = first_limit;
  return measure_safely(binding, inputs) ? ig_bound_bytes(binding) : INT64_MAX;
}

/* Where several sizes from data multiply, as a mesh's do, the usual room for each is far too much.
   Only then does half the room save well over half the bytes. */
IG_COLD static void choose_first_limit(ig_binding *binding, const ingot_tensor *inputs) {
  int limit = FIRST_LIMIT;
  int64_t bytes = bytes_at(binding, inputs, limit);
  for (; limit > 2 && bytes > IG_AMPLE_BYTES; limit /= 2) {
    int64_t fewer = bytes_at(binding, inputs, limit / 2);
    if (bytes != INT64_MAX && fewer > bytes / 3) break;
    bytes = fewer;
  }
  binding->first_limit = limit;
}

/* Whether the sizes from data can have room up to their bounds, so that no run outgrows it. */
IG_COLD static int has_ample_room(ig_binding *binding, const ingot_tensor *inputs) {
  binding->is_ample = 1;
  return measure_safely(binding, inputs) && ig_bound_bytes(binding) <= IG_AMPLE_BYTES;
}

IG_COLD static ingot_status too_large(const ig_entry *entry, const ingot_tensor *inputs,
                                      ingot_error *error) {
  const ig_symbol *largest = entry->symbols;
  if (!entry->symbol_count)
    return ig_report(error, INGOT_ERROR_MEMORY, "the model is too large for this machine");
  for (int i = 1; i < entry->symbol_count; i++)
    if (symbol_value(&entry->symbols[i], inputs) > symbol_value(largest, inputs))
      largest = &entry->symbols[i];
  return ig_report(error, INGOT_ERROR_INPUT,
                   "input '%s' has size %lld on axis %d (%s), too large for any memory",
                   entry->ports[largest->input].name,
                   (long long)inputs[largest->input].shape[largest->axis], largest->axis,
                   largest->name);
}

/* Places each kernel's scratch, and sizes the workspace. Returns 0 if a scratch is too large. */
IG_COLD static int place_scratch(ig_binding *binding) {
  binding->workspace_bytes = ig_aligned(binding->arena_bytes);
  if (IG_DATA_SIZES) binding->workspace_bytes += binding->shared_scratch_bytes;
  for (int i = 0; i < binding->entry->kernel_count; i++) {
    ig_step *step = &binding->steps[i];
#ifdef IG_SIZES_FOR_SMALLER_SHAPES /* For a build that only measures the workspace. */
    if (step->work.most_scratch > step->work.scratch) step->work.scratch = step->work.most_scratch;
#endif
    if (!step->threads || !step->work.scratch) continue;
    if (step->work.scratch > IG_MAX_BYTES / step->threads) return 0;
    step->scratch_start = ig_aligned(step->scratch_start);
    step->scratch_bytes = ig_aligned(step->work.scratch);
    size_t end = step->scratch_start + step->threads * step->scratch_bytes;
    if (end > binding->workspace_bytes) binding->workspace_bytes = end;
  }
  return 1;
}

/* Checks the inputs' shapes, and recomputes all that depends on them. */
IG_COLD __attribute__((noinline))
static ingot_status rebind(ig_session *session, ig_binding *binding, const ingot_tensor *inputs,
                           ingot_error *error) {
  const ig_entry *entry = binding->entry;
  ingot_status status;
  binding->bound = 0;
  for (int i = 0; i < entry->input_count; i++)
    if ((status = check_tensor(entry, i, &inputs[i], NULL, error))) return status;
  for (int i = 0; i < entry->symbol_count; i++)
    if ((status = check_symbol(entry, &entry->symbols[i], inputs, error))) return status;

  memset(binding->sizes, 0, session->model->program->size_count * sizeof *binding->sizes);
  binding->is_ample = 0;
  if (IG_DATA_SIZES) binding->first_limit = FIRST_LIMIT;
  bind_sizes(binding, inputs, INT64_MAX);
  const char *condition = ig_violated(binding);
  if (condition) {
    ig_report(error, INGOT_ERROR_INPUT, "the inputs must satisfy %s, but", condition);
    for (int i = 0; error && i < entry->symbol_count; i++) {
      const ig_symbol *symbol = &entry->symbols[i];
      size_t used = strlen(error->message);
      snprintf(error->message + used, sizeof error->message - used,
               "%s %s is %lld (axis %d of '%s')", i ? "," : "", symbol->name,
               (long long)binding->sizes[symbol->slot], symbol->axis,
               entry->ports[symbol->input].name);
    }
    return INGOT_ERROR_INPUT;
  }

  if (IG_DATA_SIZES_OF(entry)) {
    binding->shared_scratch_bytes = 0;
    /* Limits that were raised for other shapes can be far too much room for these. */
    if (!session->outgrown_size && bytes_at(binding, inputs, 2) > IG_AMPLE_BYTES)
      memset(binding->limits, 0, entry->data_sizes->limit_count * sizeof *binding->limits);
    choose_first_limit(binding, inputs);
    binding->is_ample = has_ample_room(binding, inputs);
  }
  if (!measure_safely(binding, inputs)) return too_large(entry, inputs, error);
  const int64_t *dims = binding->dims;
  for (int i = 0; i < entry->input_count; dims += entry->ports[i++].rank)
    if ((status = check_tensor(entry, i, &inputs[i], dims, error))) return status;

  int negative = binding->arena_bytes > (size_t)IG_MAX_BYTES;
  for (int i = 0; i < port_count(entry); i++) negative |= binding->port_bytes[i] < 0;
  if (negative) return too_large(entry, inputs, error);
  if ((status = ig_prepare(session, binding, error))) return status;
  if (!place_scratch(binding)) return too_large(entry, inputs, error);
  binding->bound = 1;
  return INGOT_OK;
}

static inline int is_bound_to(const ig_binding *binding, const ingot_tensor *inputs) {
  const ig_entry *entry = binding->entry;
  int unchanged = binding->bound;
  const int64_t *dims = binding->dims;
  for (int i = 0; unchanged && i < entry->input_count; dims += entry->ports[i++].rank)
    unchanged = matches(&inputs[i], &entry->ports[i], dims);
  return unchanged;
}

/* Whether `entry` is a specialization of `general`. Callers allocate by the general entry point's
   dtypes, so the ports are compared too, in case the file lies. */
IG_COLD static int specializes(const ig_entry *entry, const ig_entry *general) {
  const char *space = ig_is_specialization(entry) ? strstr(entry->name, " ") : NULL;
  int fits = space && !strcmp(space + 1, general->name) &&
             entry->input_count == general->input_count &&
             entry->output_count == general->output_count;
  for (int i = 0; fits && i < port_count(entry); i++)
    fits = entry->ports[i].dtype == general->ports[i].dtype &&
           entry->ports[i].mutated == general->ports[i].mutated;
  return fits;
}

/* Binds the entry point, or else a specialization of it that takes these inputs. */
IG_COLD __attribute__((noinline))
static ingot_status dispatch(ig_session *session, ig_binding **chosen, const ingot_tensor *inputs,
                             ingot_error *error) {
  ig_binding *general = *chosen, *end = session->bindings + session->model->program->entry_count;
  for (*chosen = general + 1; *chosen < end; ++*chosen)
    if (specializes((*chosen)->entry, general->entry) && is_bound_to(*chosen, inputs))
      return INGOT_OK;
  ingot_status status = rebind(session, general, inputs, error);
  for (*chosen = general + 1; status == INGOT_ERROR_INPUT && *chosen < end; ++*chosen)
    if (specializes((*chosen)->entry, general->entry) && !rebind(session, *chosen, inputs, NULL))
      return INGOT_OK;
  *chosen = general;
  return status;
}

ingot_status ig_bind(ig_session *session, int index, const ingot_tensor *inputs, int input_count,
                     ig_binding **binding, ingot_error *error) {
  if (!session || (input_count && !inputs))
    return ig_null_argument(error);
  int entry_count = session->model->program->entry_count;
  if (index < 0 || index >= entry_count)
    return ig_report(error, INGOT_ERROR_USAGE, "there is no entry point %d", index);
  *binding = &session->bindings[index];
  const ig_entry *entry = (*binding)->entry;
  if (input_count != entry->input_count)
    return ig_report(error, INGOT_ERROR_INPUT, "'%s' has %d %s, but got %d", entry->name,
                     entry->input_count, "inputs", input_count);
  return is_bound_to(*binding, inputs) ? INGOT_OK : dispatch(session, binding, inputs, error);
}

/* Refuses ports that overlap if either is written. Sorts them by address, with an insertion sort,
   which is usually linear since it starts from the last run's order. */
static ingot_status check_overlap(ig_binding *binding, ingot_error *error) {
  const ig_entry *entry = binding->entry;
  int *order = binding->by_address, count = port_count(entry);
  for (int i = 1; i < count; i++) {
    int port = order[i], at = i;
    for (; at && (uintptr_t)binding->ports[order[at - 1]] > (uintptr_t)binding->ports[port]; at--)
      order[at] = order[at - 1];
    order[at] = port;
  }
  /* It is enough to compare with the port that ends last so far: a written port that ends earlier
     and still overlaps would have overlapped that one. */
  uintptr_t reach = 0;
  int furthest = 0, furthest_is_written = 0;
  for (int i = 0; i < count; i++) {
    int port = order[i], is_written = port >= entry->input_count || entry->ports[port].mutated;
    uintptr_t start = (uintptr_t)binding->ports[port], end = start + binding->port_bytes[port];
    if (start == end) continue;
    if (start < reach && (is_written || furthest_is_written))
      return ig_report(error, INGOT_ERROR_INPUT,
                       "%s '%s' overlaps %s '%s', and the run writes to one of them",
                       role(entry, port), entry->ports[port].name, role(entry, furthest),
                       entry->ports[furthest].name);
    if (end > reach) reach = end, furthest = port, furthest_is_written = is_written;
  }
  return INGOT_OK;
}

ingot_status ig_attach(ig_binding *binding, const ingot_tensor *inputs,
                       const ingot_tensor *outputs, ingot_error *error) {
  const ig_entry *entry = binding->entry;
  const int64_t *dims = binding->dims;
  for (int i = 0; i < port_count(entry); dims += entry->ports[i++].rank) {
    const ig_port *port = &entry->ports[i];
    int is_input = i < entry->input_count;
    const ingot_tensor *tensor = is_input ? &inputs[i] : &outputs[i - entry->input_count];
    if (!is_input && !matches(tensor, port, dims))
      return check_tensor(entry, i, tensor, dims, error);
    if (binding->port_bytes[i]) {
      if (!tensor->data)
        return ig_report(error, INGOT_ERROR_INPUT, "the data of %s '%s' is NULL", role(entry, i),
                         port->name);
      if ((uintptr_t)tensor->data & (ig_width(port->dtype) - 1))
        return ig_report(error, INGOT_ERROR_INPUT, "the data of %s '%s' is not aligned to %d bytes",
                         role(entry, i), port->name, ig_width(port->dtype));
    }
    binding->ports[i] = tensor->data;
  }
  return check_overlap(binding, error);
}

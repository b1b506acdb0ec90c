/* Sessions: their workspace and threads, and the run itself. */
#include "runtime.h"

IG_COLD ingot_status IG_PUBLIC(set_parallel_for)(ig_session *session, int threads,
                                                 ingot_parallel_for *parallel_for, void *context,
                                                 ingot_error *error) {
  if (!session || (threads > 1 && !parallel_for)) return ig_null_argument(error);
  if (threads < 1 || threads > IG_MAX_THREADS)
    return ig_report(error, INGOT_ERROR_USAGE, "threads is %d, expected 1 to %d", threads,
                     IG_MAX_THREADS);
  ig_share *shares = ig_allocate(threads * sizeof *shares);
  if (!shares) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  ig_release(session->shares);
  IG_PUBLIC(pool_destroy)(session->own_pool);
  session->own_pool = NULL;
  session->shares = shares;
  session->cpu.threads = threads;
  session->parallel_for = parallel_for;
  session->context = context;
  for (int entry = 0; entry < session->model->program->entry_count; entry++)
    session->bindings[entry].bound = 0;
  return INGOT_OK;
}

ingot_status IG_PUBLIC(set_interrupt)(ig_session *session, int (*should_stop)(void *context),
                                      void *context, ingot_error *error) {
  if (!session) return ig_null_argument(error);
  session->should_stop = should_stop;
  session->stop_context = context;
  return INGOT_OK;
}

IG_COLD static ingot_status start_threads(ig_session *session, int threads, ingot_error *error) {
  if (!threads) threads = IG_PUBLIC(default_threads)();
  ingot_status status =
      IG_PUBLIC(set_parallel_for)(session, threads, IG_PUBLIC(pool_run), NULL, error);
  if (status || threads == 1) return status;
  status = IG_PUBLIC(pool_create)(threads, &session->own_pool, error);
  session->context = session->own_pool;
  return status;
}

IG_COLD ingot_status IG_PUBLIC(session_create)(const ig_model *model, int threads,
                                               ig_session **result, ingot_error *error) {
  if (result) *result = NULL;
  if (!model || !result) return ig_null_argument(error);
  const ig_program *program = model->program;
  ig_session *session = calloc(1, sizeof *session + program->entry_count * sizeof(ig_binding));
  if (!session) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  session->model = model;
  session->has_state = IG_PUBLIC(has_state)(model);
  session->cpu.l2_bytes = ig_l2_bytes();
  session->run.weights = (char *)model->weights;
  session->run.state = ig_allocate(program->state_bytes);

  int allocated = session->run.state != NULL;
  size_t handles = program->object_count * INGOT_ALIGNMENT;
  if (allocated) memset(session->run.state + program->state_bytes - handles, 0, handles);
  for (int i = 0; allocated && i < program->entry_count; i++)
    allocated = ig_binding_init(&session->bindings[i], &program->entries[i], program->size_count);
  ingot_status status = allocated ? start_threads(session, threads, error)
                                 : ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  if (status || (status = IG_PUBLIC(reset)(session, error))) {
    IG_PUBLIC(session_destroy)(session);
    return status;
  }
  *result = session;
  return INGOT_OK;
}

IG_COLD void IG_PUBLIC(session_destroy)(ig_session *session) {
  if (!session) return;
  IG_PUBLIC(pool_destroy)(session->own_pool);
  for (int entry = 0; entry < session->model->program->entry_count; entry++)
    free(session->bindings[entry].steps);
  if (!session->workspace_is_lent) ig_release(session->run.arena);
  if (session->run.state) ig_destroy_objects(session);
  ig_release(session->run.state);
  if (IG_DATA_SIZES) ig_release(session->spare);
  ig_release(session->shares);
  free(session);
}

IG_COLD ingot_status IG_PUBLIC(set_workspace)(ig_session *session, void *workspace, size_t size,
                                              ingot_error *error) {
  if (!session) return ig_null_argument(error);
  if ((uintptr_t)workspace % INGOT_ALIGNMENT)
    return ig_report(error, INGOT_ERROR_USAGE, "the %s must be aligned to %d bytes", "workspace",
                     INGOT_ALIGNMENT);
  if (!session->workspace_is_lent) ig_release(session->run.arena);
  session->run.arena = workspace;
  session->workspace_bytes = workspace ? size : 0;
  session->cleared_bytes = 0;
  session->workspace_is_lent = workspace != NULL;
  return INGOT_OK;
}

IG_COLD ingot_status IG_PUBLIC(reserve)(ig_session *session, size_t size, ingot_error *error) {
  if (!session) return ig_null_argument(error);
  if (size <= session->workspace_bytes) return INGOT_OK;
  if (session->workspace_is_lent)
    return ig_report(error, INGOT_ERROR_MEMORY, "the %s has %zu bytes, but %zu are needed",
                     "workspace", session->workspace_bytes, size);
  /* Allocating first keeps what was reserved if this fails, and untouched pages cost nothing. */
  char *workspace = ig_allocate(size);
  if (!workspace)
    return ig_report(error, INGOT_ERROR_MEMORY, "cannot allocate a workspace of %zu bytes", size);
  ig_release(session->run.arena);
  session->run.arena = workspace;
  session->workspace_bytes = size;
  session->cleared_bytes = 0;
  return INGOT_OK;
}

IG_COLD ingot_status IG_PUBLIC(workspace_size)(ig_session *session, int entry,
                                               const ingot_tensor *inputs, int input_count,
                                               size_t *size, ingot_error *error) {
  if (!size) return ig_null_argument(error);
  ig_binding *binding;
  ingot_status status = ig_bind(session, entry, inputs, input_count, &binding, error);
  if (!status) *size = binding->workspace_bytes;
  return status;
}

static ingot_status bind_ports(ig_session *session, int index, const ingot_tensor *inputs,
                               int input_count, const ingot_tensor *outputs, int output_count,
                               ig_binding **binding, ingot_error *error) {
  ingot_status status = ig_bind(session, index, inputs, input_count, binding, error);
  if (status) return status;
  const ig_entry *entry = (*binding)->entry;
  if (output_count != entry->output_count)
    return ig_report(error, INGOT_ERROR_INPUT, "'%s' has %d %s, but got %d", entry->name,
                     entry->output_count, "outputs", output_count);
  return output_count && !outputs ? ig_null_argument(error) : INGOT_OK;
}

/* Sets the outputs' types from `dims`, the shapes of all ports. */
static void describe_outputs(const ig_entry *entry, const int64_t *dims, ingot_tensor *outputs) {
  const ig_port *port = entry->ports;
  for (int i = 0; i < entry->input_count; i++) dims += port++->rank;
  for (int i = 0; i < entry->output_count; i++, port++) {
    outputs[i].dtype = port->dtype;
    outputs[i].rank = port->rank;
    for (int axis = 0; axis < port->rank; axis++) outputs[i].shape[axis] = *dims++;
  }
}

ingot_status IG_PUBLIC(output_shapes)(ig_session *session, int entry, const ingot_tensor *inputs,
                                      int input_count, ingot_tensor *outputs, int output_count,
                                      ingot_error *error) {
  ig_binding *binding;
  ingot_status status =
      bind_ports(session, entry, inputs, input_count, outputs, output_count, &binding, error);
  if (!status) describe_outputs(binding->entry, binding->dims, outputs);
  return status;
}

IG_COLD static ingot_status report_fault(ig_session *session, ingot_error *error) {
  atomic_store_explicit(&session->failed, 0, memory_order_relaxed);
  const char *origin = session->fault_origin ? session->fault_origin : "the model";
  if (session->fault == IG_FAULT_INDEX)
    return ig_report(error, INGOT_ERROR_RUN,
                     "index %lld is out of bounds for an axis of size %lld, in %s",
                     (long long)session->fault_value, (long long)session->fault_limit, origin);
  if (session->fault == IG_FAULT_DIVISION)
    return ig_report(error, INGOT_ERROR_RUN, "integer division by zero, in %s", origin);
  if (session->fault == IG_FAULT_STOPPED)
    return ig_report(error, session->fault_value, "%s", origin);
  const char *message = session->run.failure.message;
  if (session->fault == IG_FAULT_CUSTOM)
    return ig_report(error, INGOT_ERROR_RUN, "%.350s%sstatus %d, in %s", message,
                     *message ? "; " : "", (int)session->fault_value, origin);
  return ig_report(error, INGOT_ERROR_RUN, "a check failed: %s", origin);
}

static ingot_status execute(ig_session *session, ig_binding *binding, const ingot_tensor *inputs,
                            const ingot_tensor *outputs, ingot_error *error) {
  ingot_status status = ig_attach(binding, inputs, outputs, error);
  if (status) return status;
  if (session->unfinished) return ig_unfinished(error);
  if (binding->workspace_bytes > session->workspace_bytes &&
      (status = IG_PUBLIC(reserve)(session, binding->workspace_bytes, error)))
    return status;

  session->run.ports = binding->ports;
  session->run.sizes = binding->sizes;
  session->binding = binding;
  session->unfinished = session->has_state;
  if (binding->entry->run(&session->run))
    return IG_DATA_SIZES && session->outgrown_size ? INGOT_OK : report_fault(session, error);
  session->unfinished = 0;
  return INGOT_OK;
}

/* Runs until no size from data outgrows its room. `is_done` is NULL for `run`, which may not change
   the shapes of `outputs`. */
static ingot_status run(ig_session *session, int entry, const ingot_tensor *inputs, int input_count,
                        ingot_tensor *outputs, int output_count, int *is_done, ingot_error *error) {
  ig_binding *binding;
  ingot_status status =
      bind_ports(session, entry, inputs, input_count, outputs, output_count, &binding, error);
  if (status) return status;
  const ig_data_sizes *data = IG_DATA_SIZES_OF(binding->entry);
  int shapes_outputs = data && data->shapes_outputs;
  if (shapes_outputs && !is_done)
    return ig_report(error, INGOT_ERROR_USAGE,
                     "the sizes of the outputs of '%s' depend on the data; call run_sized",
                     binding->entry->name);
  while (!(status = execute(session, binding, inputs, outputs, error)) && data &&
         session->outgrown_size) {
    if (IG_DATA_SIZES && (status = ig_grow(session, entry, inputs, &binding, error))) return status;
    if (shapes_outputs) return describe_outputs(binding->entry, binding->dims, outputs), INGOT_OK;
  }
  if (status) return status;
  if (IG_DATA_SIZES && shapes_outputs) {
    ig_measure_results(binding);
    describe_outputs(binding->entry, binding->true_dims, outputs);
  }
  if (is_done) *is_done = 1;
  return INGOT_OK;
}

ingot_status IG_PUBLIC(run)(ig_session *session, int entry, const ingot_tensor *inputs,
                            int input_count, const ingot_tensor *outputs, int output_count,
                            ingot_error *error) {
  return run(session, entry, inputs, input_count, (ingot_tensor *)outputs, output_count, NULL,
             error);
}

ingot_status IG_PUBLIC(run_sized)(ig_session *session, int entry, const ingot_tensor *inputs,
                                  int input_count, ingot_tensor *outputs, int output_count,
                                  int *is_done, ingot_error *error) {
  if (!is_done) return ig_null_argument(error);
  *is_done = 0;
  return run(session, entry, inputs, input_count, outputs, output_count, is_done, error);
}

IG_COLD int IG_PUBLIC(has_data_sizes)(const ig_model *model) {
  for (int i = 0; IG_DATA_SIZES && model && i < model->program->entry_count; i++)
    if (model->program->entries[i].data_sizes) return 1;
  return 0;
}

/* The program of a static build: generated code, which accepts any file with its Plan's hash. */
#include "runtime.h"

extern const ig_program IG_IN_EACH_VARIANT(, compiled);

IG_COLD ingot_status ig_open_program(int variant, ig_section hash, ig_section plan,
                                     size_t weight_bytes, const char *name,
                                     const ig_program **program, ingot_error *error) {
  (void)plan, (void)weight_bytes;
  *program = (const ig_program *[]){IG_IN_EACH_VARIANT(&, compiled)}[variant];
  if (hash.bytes == sizeof ig_compiled.plan_hash &&
      !memcmp(hash.start, ig_compiled.plan_hash, hash.bytes))
    return INGOT_OK;
  return ig_report(error, INGOT_ERROR_FILE,
                   "%s was made for another model; use the file built with this library", name);
}

IG_COLD void ig_close_program(const ig_program *program) { (void)program; }

IG_COLD const char *ig_violated(ig_binding *binding) {
  return binding->entry->violated(binding->sizes);
}

IG_COLD int64_t ig_measure(ig_binding *binding) {
  binding->entry->shapes(binding->sizes, binding->dims);
  return binding->entry->arena_bytes(binding->sizes, -1);
}

#if IG_DATA_SIZES
void ig_measure_results(ig_binding *binding) {
  binding->entry->data_sizes->true_shapes(binding->sizes, binding->true_dims);
}

int ig_redivide(ig_run *run, int kernel) {
  ig_session *session = (ig_session *)run;
  ig_step *step = &session->binding->steps[kernel];
  /* The layers of a model share their kernels, so most calls find the work divided already. */
  if (step->definitions != session->definitions)
    ig_divide(step, session->binding->entry->kernels[kernel], run->sizes, session->cpu);
  step->definitions = session->definitions;
  return ig_place_scratch(session, step);
}
#endif

IG_COLD ingot_status ig_prepare(ig_session *session, ig_binding *binding, ingot_error *error) {
  (void)error;
  const ig_entry *entry = binding->entry;
  const ig_data_sizes *data = IG_DATA_SIZES_OF(entry);
  for (int halvings = IG_HALVINGS_SAMPLED; data && halvings >= 0; halvings--) {
    data->assume(binding->sizes, halvings);
    for (int i = 0; i < entry->kernel_count; i++) {
      if (!data->is_used_by[i]) continue;
      ig_divide(&binding->steps[i], entry->kernels[i], binding->sizes, session->cpu);
      if (IG_DATA_SIZES) ig_note_scratch(session, binding, &binding->steps[i]);
    }
  }
  for (int i = 0; i < entry->kernel_count; i++) {
    ig_step *step = &binding->steps[i];
    ig_divide(step, entry->kernels[i], binding->sizes, session->cpu);
    if (!step->work.scratch) continue;
    size_t top = entry->arena_bytes(binding->sizes, i);
    step->scratch_start = top < binding->arena_bytes ? top : binding->arena_bytes;
  }
  return INGOT_OK;
}

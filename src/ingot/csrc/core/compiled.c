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
  return binding->entry->violated ? binding->entry->violated(binding->sizes) : NULL;
}

IG_COLD int64_t ig_measure(ig_binding *binding) {
  binding->entry->shapes(binding->sizes, binding->dims);
  return binding->entry->arena_bytes(binding->sizes, -1);
}

IG_COLD ingot_status ig_prepare(ig_session *session, ig_binding *binding, ingot_error *error) {
  (void)error;
  const ig_entry *entry = binding->entry;
  for (int i = 0; i < entry->kernel_count; i++) {
    ig_step *step = &binding->steps[i];
    ig_divide(step, entry->kernels[i], binding->sizes, session->threads);
    if (!step->work.scratch) continue;
    size_t top = entry->arena_bytes(binding->sizes, i);
    step->scratch_start = top < binding->arena_bytes ? top : binding->arena_bytes;
  }
  return INGOT_OK;
}

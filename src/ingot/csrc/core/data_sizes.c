/* Sizes that a run reads from data. Only the libraries that have such sizes hold this file.

   Memory is laid out for each size's capacity: the lesser of its bound and of a limit that the
   session keeps. A run that meets a size above its limit raises that, and starts again. */
#include "runtime.h"

IG_COLD int ig_apply_limits(ig_binding *binding, int64_t cap) {
  const ig_data_sizes *data = binding->entry->data_sizes;
  int capped = 0;
  for (int i = 0; i < data->limit_count; i++) {
    int is_ample = binding->is_ample && data->limits[i].is_bounded;
    int64_t least = is_ample ? IG_AMPLE_BYTES : binding->first_limit;
    int64_t limit = binding->limits[i] > least ? binding->limits[i] : least;
    capped |= limit > cap;
    binding->sizes[data->limits[i].slot] = limit > cap ? cap : limit;
  }
  return capped;
}

IG_COLD static void forget_limits(ig_binding *binding) {
  memset(binding->limits, 0, binding->entry->data_sizes->limit_count * sizeof *binding->limits);
  binding->bound = 0;
}

IG_COLD static int stop(ig_run *run, ingot_status status) {
  return ig_stop(run, status, run->failure.message);
}

IG_COLD int ig_unmet(ig_run *run, const char *condition) {
  return stop(run, ig_report(&run->failure, INGOT_ERROR_RUN,
                             "sizes that depend on the data must satisfy %s", condition));
}

int ig_define(ig_run *run, int slot, const void *source, int64_t bound, int limit,
              const char *origin) {
  ig_session *session = (ig_session *)run;
  ig_binding *binding = session->binding;
  int64_t size;
  memcpy(&size, source, sizeof size);
  if (size < 0 || size > bound)
    return stop(run, ig_report(&run->failure, INGOT_ERROR_RUN,
                               "a size from the data is %lld, expected 0 to %lld, in %s",
                               (long long)size, (long long)bound, origin));
  if (limit >= 0 && size > binding->sizes[binding->entry->data_sizes->limits[limit].slot]) {
    /* The headroom makes sizes that creep upward cost few restarts. */
    binding->limits[limit] = size > IG_MAX_BYTES ? INT64_MAX : size + size / 2;
    session->outgrown_size = size;
    session->outgrown_origin = origin;
    return 1;
  }
  binding->sizes[slot] = size;
  session->definitions++;
  return 0;
}

IG_COLD void ig_note_scratch(const ig_session *session, ig_binding *binding, const ig_step *step) {
  int64_t each = step->work.most_scratch ? step->work.most_scratch : step->work.scratch;
  if (each > IG_MAX_BYTES / IG_MAX_THREADS) return; /* The run reports it. */
  size_t bytes =
      (step->work.most_scratch ? session->cpu.threads : step->threads) * ig_aligned(each);
  if (bytes > binding->shared_scratch_bytes) binding->shared_scratch_bytes = bytes;
}

int ig_place_scratch(ig_session *session, ig_step *step) {
  ig_run *run = &session->run;
  if (!step->threads || !step->work.scratch) return 0;
  int is_possible = step->work.scratch <= IG_MOST_DATA_BYTES / step->threads;
  step->scratch_start = ig_aligned(session->binding->arena_bytes);
  step->scratch_bytes = ig_aligned(step->work.scratch);
  size_t bytes = step->threads * step->scratch_bytes;
  if (is_possible && step->scratch_start + bytes <= session->workspace_bytes) return 0;

  /* An extent such as n * (N - n) has its peak between the samples that sized the scratch. */
  if (is_possible && bytes > session->spare_bytes && !session->workspace_is_lent) {
    ig_release(session->spare);
    session->spare = ig_allocate(bytes);
    session->spare_bytes = session->spare ? bytes : 0;
  }
  if (!is_possible || bytes > session->spare_bytes)
    return stop(run, ig_report(&run->failure, INGOT_ERROR_MEMORY,
                               "the workspace has no room for %zu bytes of scratch", bytes));
  step->scratch_start = (uintptr_t)session->spare - (uintptr_t)run->arena;
  return 0;
}

IG_COLD ingot_status ig_grow(ig_session *session, int index, const ingot_tensor *inputs,
                             ig_binding **binding, ingot_error *error) {
  ig_binding *outgrown = *binding;
  const ig_entry *entry = outgrown->entry;
  long long size = session->outgrown_size;
  session->unfinished = outgrown->bound = 0;
  ingot_status status = ig_bind(session, index, inputs, entry->input_count, binding, NULL);
  session->outgrown_size = 0;
  if (status || *binding != outgrown || ig_bound_bytes(*binding) > IG_MOST_DATA_BYTES) {
    status = ig_report(error, INGOT_ERROR_RUN,
                       "a size from the data is %lld, which needs more than the limit of %lld "
                       "bytes (IG_MOST_DATA_BYTES) or a runtime's IG_MOST_WORKSPACE_BYTES, in %s",
                       size, (long long)IG_MOST_DATA_BYTES, session->outgrown_origin);
  } else {
    status = IG_PUBLIC(reserve)(session, (*binding)->workspace_bytes, error);
  }
  if (status) forget_limits(outgrown);
  return status;
}

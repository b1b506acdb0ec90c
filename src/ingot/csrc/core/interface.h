/* The public interface. A build's NAME.h is this file from its first #include on, with types.h in
   its place and each IG_PUBLIC(x) written NAME_x. The runtime reaches it through runtime.h. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "types.h"

/* A model is immutable, and threads may share it. It must outlive its sessions. */
typedef struct IG_PUBLIC(model) IG_PUBLIC(model);

/* Each way to open checks the whole file. This one reads it, so the file may change afterwards. */
ingot_status IG_PUBLIC(open)(const char *path, IG_PUBLIC(model) **model, ingot_error *error);
/* Maps the file, so processes share its pages. It must not be written to until `close`. */
ingot_status IG_PUBLIC(open_mapped)(const char *path, IG_PUBLIC(model) **model, ingot_error *error);
/* `file` is aligned to INGOT_ALIGNMENT and stays unchanged until `close`. */
ingot_status IG_PUBLIC(open_memory)(
    const void *file, size_t size, IG_PUBLIC(model) **model, ingot_error *error);
void IG_PUBLIC(close)(IG_PUBLIC(model) *model);

/* Entry points and ports count from 0. Past the last one, `name` is NULL. */
int IG_PUBLIC(find_entry)(const IG_PUBLIC(model) *model, const char *name); /* Or -1. */
ingot_entry IG_PUBLIC(entry)(const IG_PUBLIC(model) *model, int entry);
ingot_port IG_PUBLIC(input)(const IG_PUBLIC(model) *model, int entry, int index);
ingot_port IG_PUBLIC(output)(const IG_PUBLIC(model) *model, int entry, int index);
/* Whether a run leaves something in its session for later runs. */
int IG_PUBLIC(has_state)(const IG_PUBLIC(model) *model);
/* Whether any size in the model depends on the data. Call such a model with `run_sized`. */
int IG_PUBLIC(has_data_sizes)(const IG_PUBLIC(model) *model);

/* A session holds the workspace, the state and the threads. It has one caller at a time. */
typedef struct IG_PUBLIC(session) IG_PUBLIC(session);

/* `threads` counts the caller; 0 stands for the default. */
ingot_status IG_PUBLIC(session_create)(
    const IG_PUBLIC(model) *model, int threads, IG_PUBLIC(session) **session, ingot_error *error);
void IG_PUBLIC(session_destroy)(IG_PUBLIC(session) *session);
/* Puts the state back to what it was when the model was built. */
ingot_status IG_PUBLIC(reset)(IG_PUBLIC(session) *session, ingot_error *error);
/* The bytes that the state takes when saved. If the model has objects, a run may change that. */
size_t IG_PUBLIC(state_size)(const IG_PUBLIC(session) *session);
ingot_status IG_PUBLIC(save_state)(
    const IG_PUBLIC(session) *session, void *saved, size_t size, ingot_error *error);
/* Takes what any session of this model has saved. If it fails, the session is as it was. */
ingot_status IG_PUBLIC(restore_state)(
    IG_PUBLIC(session) *session, const void *saved, size_t size, ingot_error *error);
/* Seeds the random generator, which starts as if seeded with 0. Returns whether there is one. */
int IG_PUBLIC(seed)(IG_PUBLIC(session) *session, uint64_t seed);

/* Sets the dtype, rank and shape of each output. It ignores `data` on both sides. */
ingot_status IG_PUBLIC(output_shapes)(
    IG_PUBLIC(session) *session, int entry, const ingot_tensor *inputs, int input_count,
    ingot_tensor *outputs, int output_count, ingot_error *error);
/* Writes to the outputs' data. It allocates only if the workspace or its scratch has to grow. */
ingot_status IG_PUBLIC(run)(
    IG_PUBLIC(session) *session, int entry, const ingot_tensor *inputs, int input_count,
    const ingot_tensor *outputs, int output_count, ingot_error *error);
/* As `run`, which refuses an entry point if its outputs' sizes depend on the data. For those,
   `output_shapes` gives the room to allocate. If this sets `*is_done`, each output now has its true
   shape, and is dense at the start of its memory. If not, the outputs were too small, and the run
   has changed nothing but them: allocate for their new shapes, and call it again. */
ingot_status IG_PUBLIC(run_sized)(
    IG_PUBLIC(session) *session, int entry, const ingot_tensor *inputs, int input_count,
    ingot_tensor *outputs, int output_count, int *is_done, ingot_error *error);
/* A run calls `should_stop` often, on the caller's thread, and ends with INGOT_ERROR_RUN once that
   returns anything but 0. It may be NULL, as it is at first. */
ingot_status IG_PUBLIC(set_interrupt)(
    IG_PUBLIC(session) *session, int (*should_stop)(void *context), void *context,
    ingot_error *error);

/* The bytes that a run on inputs of these shapes needs, with the session's threads. */
ingot_status IG_PUBLIC(workspace_size)(
    IG_PUBLIC(session) *session, int entry, const ingot_tensor *inputs, int input_count,
    size_t *size, ingot_error *error);
ingot_status IG_PUBLIC(reserve)(IG_PUBLIC(session) *session, size_t size, ingot_error *error);
/* Lends memory aligned to INGOT_ALIGNMENT, which then never grows. NULL takes it back. */
ingot_status IG_PUBLIC(set_workspace)(
    IG_PUBLIC(session) *session, void *workspace, size_t size, ingot_error *error);

/* Replaces the session's own threads. `count` will be at most `threads`. */
ingot_status IG_PUBLIC(set_parallel_for)(
    IG_PUBLIC(session) *session, int threads, ingot_parallel_for *parallel_for, void *context,
    ingot_error *error);

/* The processors that this process may use, by its affinity and its container's quota. */
int IG_PUBLIC(default_threads)(void);

/* Threads to share among sessions and models: pool_run is a parallel-for, `pool` its context. */
ingot_status IG_PUBLIC(pool_create)(int threads, void **pool, ingot_error *error);
void IG_PUBLIC(pool_run)(void *pool, int count, ingot_task *task, void *argument);
void IG_PUBLIC(pool_destroy)(void *pool);

#ifdef __cplusplus
}
#endif

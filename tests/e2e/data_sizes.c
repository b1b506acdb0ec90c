/* Runs a model of 300 floats, whose output has one element for each positive one. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { LENGTH = 300 };

int main(void) {
  static float x[LENGTH], y[LENGTH];
  model_model *model;
  model_session *session;
  ingot_error error;
  assert(!model_open("model.ingot", &model, &error) && model_has_data_sizes(model));
  assert(!model_session_create(model, 2, &session, &error));

  ingot_tensor input = {x, INGOT_FLOAT32, 1, {LENGTH}}, room = {y, 0, 0, {0}};
  assert(!model_output_shapes(session, 0, &input, 1, &room, 1, &error) && room.shape[0] == LENGTH);
  assert(model_run(session, 0, &input, 1, &room, 1, &error) == INGOT_ERROR_USAGE);
  assert(strstr(error.message, "run_sized"));

  size_t bytes;
  assert(!model_workspace_size(session, 0, &input, 1, &bytes, &error));
  void *workspace = aligned_alloc(INGOT_ALIGNMENT, bytes);
  assert(!model_set_workspace(session, workspace, bytes, &error));
  for (int count = 1; count <= LENGTH; count++) {
    x[count - 1] = (float)count / LENGTH;
    ingot_tensor output = room;
    int is_done;
    if (model_run_sized(session, 0, &input, 1, &output, 1, &is_done, &error))
      return fprintf(stderr, "%d elements: %s\n", count, error.message), 1;
    assert(is_done && output.shape[0] == count);
  }
  model_session_destroy(session);
  model_close(model);
  free(workspace);
  return 0;
}

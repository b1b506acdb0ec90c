/* Trains a built step on batches of 5 by 3 from the standard input, and prints each loss. Halfway,
   it goes on in a new session from the saved state. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
  model_model *model = NULL;
  model_session *session = NULL;
  ingot_error error;
  float batch[15], loss;
  ingot_tensor input = {batch, INGOT_FLOAT32, 2, {5, 3}}, output = {&loss, INGOT_FLOAT32, 0, {0}};
  int failed = model_open("model.ingot", &model, &error) ||
               model_session_create(model, 1, &session, &error);
  for (int step = 0; !failed && fread(batch, sizeof batch, 1, stdin); step++) {
    if (step == 10) {
      size_t size = model_state_size(session);
      void *saved = malloc(size);
      failed = model_save_state(session, saved, size, &error);
      model_session_destroy(session);
      failed = model_session_create(model, 1, &session, &error) || failed ||
               model_restore_state(session, saved, size, &error);
      free(saved);
    }
    failed = failed || model_run(session, 0, &input, 1, &output, 1, &error);
    printf("%.9g\n", loss);
  }
  if (failed) fprintf(stderr, "%s\n", error.message);
  model_session_destroy(session);
  model_close(model);
  return failed;
}

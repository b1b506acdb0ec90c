/* Makes, runs, saves, restores and destroys sessions of kit.Stacking, for a sanitizer to watch. */
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define CHECK(claim) if (!(claim)) return __LINE__

int main(void) {
  float x[3] = {1, 2, 3}, y[3], again[3];
  ingot_tensor input = {x, INGOT_FLOAT32, 1, {3}}, output = {y, INGOT_FLOAT32, 1, {3}};
  model_model *model;
  CHECK(!model_open("model.ingot", &model, NULL));
  for (int round = 0; round < 20; round++) {
    model_session *first, *second;
    CHECK(!model_session_create(model, 1 + round % 2, &first, NULL));
    CHECK(!model_session_create(model, 1, &second, NULL));
    for (int i = 0; i < round; i++) CHECK(!model_run(first, 0, &input, 1, &output, 1, NULL));
    size_t size = model_state_size(first);
    char *saved = malloc(size);
    CHECK(model_save_state(first, saved, size - 1, NULL) == INGOT_ERROR_MEMORY);
    CHECK(!model_save_state(first, saved, size, NULL));
    CHECK(!model_restore_state(second, saved, size, NULL));
    for (size_t cut = 0; cut < size; cut++)
      CHECK(model_restore_state(second, saved, cut, NULL) == INGOT_ERROR_FILE);
    CHECK(!model_run(first, 0, &input, 1, &output, 1, NULL));
    memcpy(again, y, sizeof y);
    CHECK(!model_run(second, 0, &input, 1, &output, 1, NULL) && !memcmp(again, y, sizeof y));
    CHECK(!model_reset(first, NULL) && !model_run(first, 0, &input, 1, &output, 1, NULL));
    CHECK((memcmp(again, y, sizeof y) == 0) == (round == 0));
    free(saved);
    model_session_destroy(first);
    model_session_destroy(second);
  }
  model_close(model);
  return 0;
}

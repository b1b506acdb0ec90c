/* Looks up decompositions by their schemas in the table that examples/variance.py describes. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

extern const unsigned char variance_table_ingot[];
extern const size_t variance_table_ingot_size;

static const char *const schemas[] = {
    "aten::var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, "
    "bool keepdim=False) -> Tensor",
    "aten::var(Tensor self, bool unbiased=True) -> Tensor"};

static ingot_error error;

static void check(ingot_status status) {
  if (status == INGOT_OK) return;
  fprintf(stderr, "%s\n", error.message);
  exit(1);
}

int main(void) {
  runtime_model *table;
  runtime_session *session;
  check(runtime_open_memory(variance_table_ingot, variance_table_ingot_size, &table, &error));
  check(runtime_session_create(table, 1, &session, &error));

  float squares[12], variances[4];
  for (int i = 0; i < 12; i++) squares[i] = (float)(i * i);
  for (int rows = 2; rows <= 4; rows++) {
    for (int i = 0; i < 2; i++) {
      int entry = runtime_find_entry(table, schemas[i]);
      ingot_tensor input = {squares, INGOT_FLOAT32, 2, {rows, 12 / rows}};
      ingot_tensor output = {variances, 0, 0, {0}};
      check(runtime_output_shapes(session, entry, &input, 1, &output, 1, &error));
      check(runtime_run(session, entry, &input, 1, &output, 1, &error));
      for (int j = 0; j < (output.rank ? output.shape[0] : 1); j++) printf("%.4f ", variances[j]);
      printf("\n");
    }
  }
  runtime_session_destroy(session);
  runtime_close(table);
  return 0;
}

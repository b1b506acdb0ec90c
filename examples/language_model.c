/* Greedy decoding with the build of examples/language_model.py.

     generate model.ingot COUNT TOKEN ... */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int64_t likeliest(const ingot_tensor *logits) {
  const float *scores = logits->data;
  int64_t best = 0;
  for (int64_t token = 1; token < logits->shape[1]; token++)
    if (scores[token] > scores[best]) best = token;
  return best;
}

int main(int argc, char **argv) {
  if (argc < 4) return fprintf(stderr, "usage: generate model.ingot COUNT TOKEN ...\n"), 2;
  int64_t *tokens = malloc((argc - 3) * sizeof *tokens);
  for (int i = 3; tokens && i < argc; i++) tokens[i - 3] = atoll(argv[i]);
  ingot_tensor input = {tokens, INGOT_INT64, 2, {1, argc - 3}}, logits = {0};

  model_model *model = NULL;
  model_session *session = NULL;
  ingot_error error;
  int failed = model_open(argv[1], &model, &error) ||
               model_session_create(model, 0, &session, &error);
  int entry = model_find_entry(model, "prefill");
  failed = failed || model_output_shapes(session, entry, &input, 1, &logits, 1, &error);
  if (!failed) logits.data = malloc(logits.shape[1] * sizeof(float));

  /* The session keeps the keys and values, so each later run takes just the newest token. */
  for (int left = atoi(argv[2]); left > 0 && !failed; left--) {
    if ((failed = model_run(session, entry, &input, 1, &logits, 1, &error))) break;
    tokens[0] = likeliest(&logits);
    printf("%lld\n", (long long)tokens[0]);
    input.shape[1] = 1;
    entry = model_find_entry(model, "decode");
  }
  if (failed) fprintf(stderr, "%s\n", error.message);

  model_session_destroy(session);
  model_close(model);
  free(logits.data);
  free(tokens);
  return failed;
}
